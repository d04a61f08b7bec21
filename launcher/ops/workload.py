"""The steps of a launch that depend on what is launched."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Config, Host
from launcher.diagnose.checks import Needs
from launcher.ops.context import Context
from launcher.ops.survey import script_needs
from launcher.plan.network import Site


class Workload:
    """What the ranks run: by default, the user's own program."""

    has_project = True

    def secrets(self, context: Context) -> dict[str, str]:
        return context.secrets()

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        return script_needs(context.config, hosts)

    def pythons(self, context: Context, hosts: Sequence[Host], needs: Needs, *, dry: bool) -> Mapping[str, str]:
        """Interpreters that take the place of the hosts' own."""
        return {}

    def stage(self, context: Context, sites: Sequence[Site], *, dry: bool) -> Mapping[str, tuple[str, ...]]:
        """For one of ddpctl's own programs: gets the hosts ready, and gives each one's module and arguments."""
        return {}


def workload_for(config: Config) -> Workload:
    if config.serve:
        from launcher.ops.served import Served

        return Served()
    return Workload()

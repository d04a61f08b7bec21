"""The steps of a launch that depend on what is launched."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Config, Host
from launcher.contract.environments import Environment, Pythons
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

    def pythons(self, context: Context, hosts: Sequence[Host], needs: Needs, *, dry: bool) -> Pythons:
        """Gets the hosts' environments ready; if `dry`, only finds them."""
        if not (context.config.job.requirements or context.config.job.setup):
            return {}
        from launcher.ops.provision import provision

        return provision(context, hosts, needs, dry=dry)

    def stage(self, context: Context, sites: Sequence[Site], *, dry: bool) -> Mapping[str, tuple[str, ...]]:
        """For one of ddpctl's own programs: gets the hosts ready, and gives each one's module and arguments."""
        return {}


def workload_for(config: Config) -> Workload:
    if config.serve:
        from launcher.ops.serving import Serving

        return Serving(config.serve)
    return Workload()


def built_pythons(context: Context, hosts: Sequence[Host]) -> Pythons:
    """The job's environments as they stand, for `survey`. Nothing is installed, and `setup` does not run.

    Where `requirements` has changed since the last launch, this is the venv of that launch.
    """
    workload = workload_for(context.config)
    found = workload.pythons(context, hosts, workload.needs(context, hosts), dry=True)
    return {name: Environment(each.earlier) if each.earlier else each for name, each in found.items()}

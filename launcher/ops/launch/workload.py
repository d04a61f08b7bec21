"""The steps of a launch that depend on what is launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from launcher.config.model import Host, Job
from launcher.contract.environments import Pythons
from launcher.contract.plan import RunPlan
from launcher.diagnose.checks import Needs
from launcher.ops.context import Context
from launcher.ops.launch.survey import script_needs
from launcher.plan.network import Site


@dataclass(frozen=True)
class Assignment:
    """Each host's share of one of ddpctl's own programs. It is empty for the user's program."""

    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by host: a module and its arguments
    send_weights: Callable[[], None] = lambda: None
    files: Mapping[str, str] = field(default_factory=dict)  # written into every host's run directory


class Workload(Protocol):
    """What the ranks run. Only `install`, and the assignment's `send_weights`, change anything on a host."""

    has_project: bool  # whether it runs from the project's files

    def secrets(self, context: Context) -> dict[str, str]:
        """Read the ranks' secrets from the controller's environment. Raises if one is missing."""

    def keys(self, run: RunPlan) -> dict[str, str]:
        """Derive further secrets from the run's token, so that a host that comes back gets the same ones."""

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        """List the packages that each host's Python must have."""

    def find_pythons(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        """Find the environments that `install` would use, whether or not they are built yet."""

    def install(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        """Build the environments that are missing."""

    def assign(self, context: Context, sites: Sequence[Site]) -> Assignment:
        """Decide what each host runs."""


class UserProgram:
    """The user's own script, module or command."""

    has_project = True

    def secrets(self, context: Context) -> dict[str, str]:
        return context.secrets()

    def keys(self, run: RunPlan) -> dict[str, str]:
        return {}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        return script_needs(context.config, hosts)

    def find_pythons(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        if not _has_own_environment(context.config.job):
            return {}
        from launcher.ops.launch import provision

        return provision.find(context, hosts, provision.job_recipes_before_sync(context, hosts, needs))

    def install(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        job = context.config.job
        if not _has_own_environment(job):
            return {}
        from launcher.ops.launch import provision

        recipes = provision.job_recipes(context, hosts, needs)
        return provision.install(context, hosts, recipes, job.requirements or "the job's packages")

    def assign(self, context: Context, sites: Sequence[Site]) -> Assignment:
        return Assignment()


def _has_own_environment(job: Job) -> bool:
    return bool(job.requirements or job.setup)

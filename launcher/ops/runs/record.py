"""Reading back what a run was made from, and where its outputs are."""

from launcher.contract.errors import ConfigError, DdpctlError, Finding
from launcher.contract.plan import OUTPUTS, RunPlan
from launcher.contract.results import RunRecord
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.status import look


def record(context: Context, run: str | None) -> RunRecord:
    plan, names = _find(context, run)
    found = context.fleet.each(
        lambda host, agent: agent.call(runs.record, context.job, host.name, plan.run),
        [host for host in context.config.hosts if host.name in names],
    )
    packages = {name: versions for name, (_, versions) in found.items() if name in plan.procs}
    return RunRecord(plan.job, plan.run, *plan.source, max(diff for diff, _ in found.values()), packages)


def path_to_pull(context: Context, path: str | None, run: str | None) -> str:
    """Return `path`, or else that of the run's DDPCTL_OUT in the workdir."""
    if path is not None and run is not None:
        raise ConfigError(Finding("--run chooses a run's DDPCTL_OUT, and so takes no path", "give one of the two"))
    return f"{OUTPUTS}/{_find(context, run)[0].run}" if path is None else path


def _find(context: Context, run: str | None) -> tuple[RunPlan, list[str]]:
    seen = split(look(context, run))
    if not seen.answers:
        raise DdpctlError(Finding(f"{context.job} has not run on these hosts", "start it with `ddpctl run`"))
    context.warn(seen.warnings)
    return next(iter(seen.answers.values())).plan, list(seen.answers)

"""Listing every job of this user on the hosts."""

from launcher.contract.errors import DdpctlError, merge_errors
from launcher.contract.history import View
from launcher.contract.status import RunStatus
from launcher.diagnose.summary import summarise
from launcher.host.agent.calls import overview
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.plan import roles


def jobs(context: Context) -> list[RunStatus]:
    """Describe each job's latest run: the running ones, then the queue in its order, then the rest, newest first."""
    hosts = roles.members(context.config)
    outcomes = split(context.fleet.attempt(lambda host, agent: agent.call(overview.jobs, host.name), hosts))
    if not outcomes.answers:
        raise merge_errors(list(outcomes.errors.values()))
    context.warn(outcomes.warnings)
    by_run: dict[tuple[str, str], dict[str, View]] = {}
    for asked, found in outcomes.answers.items():
        for name, view in found:
            views = by_run.setdefault((view.plan.job, view.plan.run), {})
            if name == asked or name not in views:
                views[name] = view
    statuses = []
    for (job, _), views in by_run.items():
        seen: dict[str, View | DdpctlError | None] = {**dict.fromkeys(outcomes.answers), **outcomes.errors, **views}
        statuses.append((next(iter(views.values())).plan.created, summarise(job, seen)))
    newest = {status.job: status for _, status in sorted(statuses, key=lambda pair: pair[0])}
    shown = [status for _, status in statuses if status.live or newest[status.job] is status]
    return sorted(shown, key=_order)


def _order(status: RunStatus) -> tuple[bool, bool, float]:
    started = status.started or 0.0
    return not status.live, status.state == "queued", started if status.live else -started

"""Looking at runs."""

from functools import partial

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, merge_errors
from launcher.contract.history import View
from launcher.contract.plan import run_number
from launcher.contract.status import RunStatus
from launcher.diagnose.summary import Seen, summarise
from launcher.host.agent.calls import runs as host_runs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.plan import roles
from launcher.remote.agent import Agent


def status(context: Context, run: str | None = None) -> RunStatus:
    seen, others = _look(context, run, vitals=True)
    found = judge(context, seen)
    if run is None and not found.live and _is_launching(context, seen):
        return RunStatus(context.job, "starting", notes=("a launch has begun, and has not started any rank yet",))
    notes = [
        f"run {run_number(name)} is live too, on {wording.host_list(hosts)}: see it with --run {name}; `stop` ends both"
        for name, hosts in others.items()
    ]
    return found._replace(notes=(*found.notes, *notes))


def _is_launching(context: Context, seen: Seen) -> bool:
    answering = [host for host in roles.members(context.config) if not isinstance(seen[host.name], DdpctlError)]
    asked = context.fleet.attempt(
        lambda host, agent: agent.call(host_runs.is_launching, context.job, host.name), answering
    )
    return True in asked.values()


def judge(context: Context, seen: Seen) -> RunStatus:
    def left_out(path: str) -> str | None:
        from launcher.project import absent

        return absent.remedy_for(context.config, path)

    judged = summarise(context.job, seen, left_out)
    if judged.cause is None:
        return judged
    from launcher.ops.runs.missing_files import with_files_elsewhere

    return judged._replace(cause=with_files_elsewhere(context, seen, judged.cause))


def look(context: Context, run: str | None = None, *, vitals: bool = False) -> Seen:
    """Fetch every host's view of one run: by default the live one, else the latest that any of them knows."""
    return _look(context, run, vitals=vitals)[0]


def _look(context: Context, run: str | None, *, vitals: bool) -> tuple[Seen, dict[str, list[str]]]:
    """Also returns the hosts of any other live run."""

    def ask(wanted: str | None, host: Host, agent: Agent) -> View | None:
        return agent.call(host_runs.view, context.job, host.name, wanted, vitals, [each.name for each in hosts])

    hosts = roles.members(context.config)
    seen = context.fleet.attempt(partial(ask, run), hosts)
    outcomes = split(seen)
    known = {name: view.plan for name, view in outcomes.answers.items()}
    if not known:
        if outcomes.errors:
            raise merge_errors(list(outcomes.errors.values()))
        if run:
            raise ConfigError(Finding(f"{context.job} has no run {run} on these hosts", "list them with `ddpctl runs`"))
        return seen, {}
    views = outcomes.answers
    latest = max(views.values(), key=lambda view: (view.alive, run_number(view.plan.run), view.plan.created)).plan.run
    behind = [host for host in hosts if host.name in known and known[host.name].run != latest]
    others: dict[str, list[str]] = {}
    for host in behind:
        if views[host.name].alive:
            others.setdefault(known[host.name].run, []).append(host.name)
    return {**seen, **context.fleet.attempt(partial(ask, latest), behind)}, others


def runs(context: Context) -> list[RunStatus]:
    """List the runs that the hosts keep, oldest first."""
    results = context.fleet.attempt(
        lambda host, agent: agent.call(host_runs.views, context.job, host.name),
        roles.members(context.config),
    )
    outcomes = split(results)
    if not outcomes.answers:
        raise merge_errors(list(outcomes.errors.values()))
    context.warn(outcomes.warnings)
    by_run: dict[str, dict[str, View | DdpctlError | None]] = {}
    for name, views in outcomes.answers.items():
        for view in views:
            by_run.setdefault(view.plan.run, {**dict.fromkeys(results), **outcomes.errors})[name] = view
    return [summarise(context.job, by_run[run]) for run in sorted(by_run, key=lambda run: (run_number(run), run))]

"""The status of a run that has not been placed yet, and of a sweep."""

from collections.abc import Callable, Mapping

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Refused
from launcher.contract.history import VANISHED, TrialView, Verdict, View
from launcher.contract.plan import RunPlan
from launcher.contract.queue import Request
from launcher.contract.status import LIVE_STATES, Cause, HostState, HostStatus, RunState, RunStatus, TrialStatus

Seen = Mapping[str, View | DdpctlError | None]
Summarise = Callable[[Seen], RunStatus]


def as_placed(seen: Seen) -> Seen:
    """Leave out the hosts on which a queued run waited and was not placed, and give the others its final plan."""
    plan = next((view.plan for view in seen.values() if isinstance(view, View) and view.plan.was_queued), None)
    if plan is None:
        return seen
    return {
        host: view._replace(plan=plan) if isinstance(view, View) else view
        for host, view in seen.items()
        if host in plan.procs
    }


def summarise_queued(job: str, plan: RunPlan, seen: Seen, summarise: Summarise) -> RunStatus:
    assert plan.queue
    views = {host: view for host, view in seen.items() if isinstance(view, View)}
    live = {host: view for host, view in views.items() if view.alive}
    verdict = None if live else _verdict(plan, views)
    trials = _trials(plan.queue, views, verdict, summarise, unseen=len(views) < len(plan.procs))
    is_running = any(trial.host and trial.state in LIVE_STATES for trial in trials)
    has_waited = any(view.history.queued for view in live.values())
    state: RunState = "starting"
    if verdict:
        state = verdict.state
    elif is_running or (trials and all(trial.host for trial in trials)):
        state = "running"
    elif has_waited or trials:
        state = "queued"
    ends = [view.history.ended.time for view in views.values() if view.history.ended]
    end = max(ends, default=None) if verdict else max(view.now for view in views.values())
    waits: dict[str, list[str]] = {}
    for host, view in live.items():
        if view.history.queued and view.history.queued.waits_for:
            waits.setdefault(view.history.queued.waits_for, []).append(host)
    return RunStatus(
        job=job,
        state=state,
        hosts=tuple(_host(host, seen, state) for host in plan.procs),
        cause=_cause(verdict, trials) if verdict and state == "failed" else None,
        run=plan.run,
        started=plan.created,
        duration=max(0.0, end - plan.created) if end else None,
        notes=tuple(f"{wording.host_list(hosts)}: {text}" for text, hosts in waits.items()),
        gpus=plan.queue.gpus,
        trials=trials,
    )


def _verdict(plan: RunPlan, views: Mapping[str, View]) -> Verdict:
    verdicts = [view.history.ended.verdict for view in views.values() if view.history.ended]
    stopped = [verdict for verdict in verdicts if verdict.state == "stopped"]
    return next(iter([*stopped, *verdicts]), Verdict("failed", "lost", plan.hub_host, VANISHED))


def _host(name: str, seen: Seen, state: RunState) -> HostStatus:
    view = seen.get(name)
    if isinstance(view, DdpctlError):
        return HostStatus(name, "unreachable", view.findings[0].message)
    if view is None:
        return HostStatus(name, "none", "no record of the run")
    if view.history.ended:
        return HostStatus(name, view.history.ended.verdict.state)
    return HostStatus(name, state) if view.alive else HostStatus(name, "lost", "its supervisor is gone")


def _trials(
    request: Request, views: Mapping[str, View], verdict: Verdict | None, summarise: Summarise, *, unseen: bool
) -> tuple[TrialStatus, ...]:
    if not request.sweep:
        return ()
    begun = {trial.plan.trial: (host, view, trial) for host, view in views.items() for trial in view.trials}

    def describe(number: int, host: str, view: View, trial: TrialView) -> TrialStatus:
        status = summarise({host: View(trial.plan, trial.history, trial.alive, view.now, view.workdir)})
        code = None if status.live or status.state == "stopped" else status.exit_code
        values = request.values(number)
        return TrialStatus(number, values, status.state, host, code, status.duration, trial.last_line, status.cause)

    # Once the sweep is over, a trial with no record never started, unless it is on a host that does not answer.
    absent: HostState = "queued" if verdict is None else "unreachable" if unseen else "stopped"
    return tuple(
        describe(number, *begun[number]) if number in begun else TrialStatus(number, request.values(number), absent)
        for number in range(request.trials)
    )


def _cause(verdict: Verdict, trials: tuple[TrialStatus, ...]) -> Cause:
    if verdict.reason == "queue":
        remedy = "pass --wait to queue it"
        return Cause(None, None, verdict.detail, remedy, "launch", verdict.detail, exit_code=Refused.exit_code)
    if verdict.reason == "trials":
        first = next((trial for trial in trials if trial.cause), None)
        summary = f"trial {first.trial}: {first.cause.summary}" if first and first.cause else verdict.detail
        return Cause(
            first.host if first else None, None, summary, "`ddpctl status` lists the trials", headline=verdict.detail
        )
    text = f"{verdict.host} was lost: {verdict.detail}"
    return Cause(verdict.host, None, text, "check the host and its network, and submit it again", "lost", text)

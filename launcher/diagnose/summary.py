"""Combines the hosts' views of a run into its status."""

from collections.abc import Mapping

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.history import VANISHED, Life, Verdict, View, Vitals
from launcher.contract.plan import RunPlan
from launcher.contract.sources import is_rank, rank_of
from launcher.contract.status import Cause, HostStatus, RankState, RankStatus, RunState, RunStatus, StackGroup
from launcher.diagnose.cause import Ending, LeftOut, Suspicion, find_cause, group_cause, hang_cause
from launcher.diagnose.queued import as_placed, summarise_queued
from launcher.diagnose.returns import awaits_lost_hosts
from launcher.diagnose.stacks import group_stacks

UP_AFTER = 10.0
_NOT_LISTED = DdpctlError(Finding("it is not among the hosts that were given"))
Seen = Mapping[str, View | DdpctlError | None]  # by host: its view, or why there is none


def summarise(job: str, seen: Seen, left_out: LeftOut = lambda path: None) -> RunStatus:
    seen = as_placed({view.host or name if isinstance(view, View) else name: view for name, view in seen.items()})
    plan = next((view.plan for view in seen.values() if isinstance(view, View)), None)
    if plan and plan.queue:
        status = summarise_queued(job, plan, seen, lambda trial: _summarise(job, trial, left_out))
    else:
        status = _summarise(job, seen, left_out)
    return status._replace(**plan.source._asdict()) if plan else status


def _summarise(job: str, seen: Seen, left_out: LeftOut) -> RunStatus:
    views = {host: view for host, view in seen.items() if isinstance(view, View)}
    if not views:
        return RunStatus(job, "none", hosts=tuple(_host(host, view, "none") for host, view in seen.items()))
    plan = next(iter(views.values())).plan
    attempt = max(0, *(view.history.attempt for view in views.values()))
    names = list(dict.fromkeys([*plan.procs, *views]))
    verdict = _verdict(plan, views)
    state = verdict.state if verdict else _live_state(plan, views)
    hosts = tuple(_host(name, seen.get(name, _NOT_LISTED), state) for name in names)
    ends = [view.history.ended.time for view in views.values() if view.history.ended]
    start = min((view.history.started for view in views.values() if view.history.started), default=None)
    end = max(ends, default=None) if verdict else max(view.now for view in views.values())
    hung = any(view.alive and view.history.condition.hung for view in views.values())
    notes = [note for view in views.values() if view.alive for note in view.history.condition.notes]
    cause = _cause(verdict, views, attempt, left_out) if verdict and state == "failed" else None
    # The culprit may not have got as far as exiting by itself.
    ranks = tuple(
        rank._replace(state="failed")
        if cause and (rank.host, rank.rank, rank.state) == (cause.host, cause.rank, "stopped")
        else rank
        for rank in _ranks(plan, views, hosts, attempt)
    )
    return RunStatus(
        job=job,
        state=state,
        attempt=attempt,
        master=plan.master,
        hosts=hosts,
        ranks=ranks,
        cause=cause,
        run=plan.run,
        started=start or plan.created,
        duration=max(0.0, end - start) if start and end else None,
        api_healthy=any(v.alive and v.history.condition.api_healthy for v in views.values()) if plan.has_api else None,
        hang=tuple(_dumped(views)) if hung or (verdict and verdict.reason == "hang") else (),
        notes=tuple(notes),
    )


def is_up(status: RunStatus) -> bool:
    if status.state == "queued":
        return True
    if status.state != "running" or any(rank.state not in ("running", "succeeded") for rank in status.ranks):
        return False
    if status.api_healthy is not None:
        return status.api_healthy
    running = [rank for rank in status.ranks if rank.state == "running"]
    return bool(running) and (
        all(rank.reached_master for rank in running) or all((rank.uptime or 0) >= UP_AFTER for rank in running)
    )


def _verdict(plan: RunPlan, views: Mapping[str, View]) -> Verdict | None:
    """Returns how the run ended, or None while any supervisor that we can see is still running."""
    if any(view.alive for view in views.values()):
        return None
    verdicts = {host: view.history.ended.verdict for host, view in views.items() if view.history.ended}
    stopped = next((verdict for verdict in verdicts.values() if verdict.state == "stopped"), None)
    if plan.hub_host in verdicts:
        own = verdicts[plan.hub_host]
        return (stopped or _which_was_lost(plan, own, verdicts)) if own.reason == "lost" else own
    if plan.policy.min_hosts is not None and not stopped and plan.hub_host not in views:
        # A host that left an elastic run does not know how it went on.
        verdicts = {host: verdict for host, verdict in verdicts.items() if verdict.host in (None, plan.hub_host)}
    # Prefer a verdict that the hub sent to one that only says that the hub was lost.
    told = [
        verdict for verdict in verdicts.values() if not (verdict.reason == "lost" and verdict.host == plan.hub_host)
    ]
    lost = next((host for host in plan.procs if host in views and host not in verdicts), plan.hub_host)
    fallback = Verdict("failed", "lost", lost, VANISHED)
    return stopped or next(iter([*told, *verdicts.values()]), fallback)


def _which_was_lost(plan: RunPlan, hubs: Verdict, verdicts: Mapping[str, Verdict]) -> Verdict:
    """Decides which host was lost when each side of a network cut blames the other.

    The hub's verdict stands, unless there are several other hosts and all of them lost the hub.
    """
    lost_the_hub = {host for host, v in verdicts.items() if v.reason == "lost" and v.host == plan.hub_host != host}
    theirs = verdicts.get(hubs.host or "")
    if theirs and theirs.reason == "lost" and theirs.host == hubs.host and theirs.detail != VANISHED:
        return theirs._replace(failure=hubs.failure)
    detail = f"it was silent for more than {wording.duration(plan.policy.peer_timeout)}"
    if len(lost_the_hub) == len(plan.procs) - 1 > 1:
        return hubs._replace(host=plan.hub_host, detail=detail)
    # Its supervisor lived to record an end, so it gave up first and was not killed.
    return hubs._replace(detail=detail) if hubs.host in lost_the_hub and hubs.detail == VANISHED else hubs


def _live_state(plan: RunPlan, views: Mapping[str, View]) -> RunState:
    alive = [view.history for view in views.values() if view.alive]
    elastic = plan.policy.min_hosts is not None
    reasons = {history.halting.reason for history in alive if history.halting}
    lacks_a_host = len(alive) < len(views) or (bool(reasons) and len(views) < len(plan.procs))
    if lacks_a_host and awaits_lost_hosts(views):
        return "restarting"
    if not elastic and len(alive) < len(views):
        return "stopping"
    if "restart" in reasons:
        return "restarting"
    if reasons and not (elastic and any(not history.halting for history in alive)):
        return "stopping"
    spawned = all(
        any(is_rank(source) for source in view.history.lives) or not view.plan.procs.get(host)
        for host, view in views.items()
        if view.alive
    )
    ends = [life.exited for each in alive for source, life in each.lives.items() if is_rank(source) and life.exited]
    if elastic and any(end.code or end.ended_by_us for end in ends):
        return "restarting"
    if spawned:
        return "running"
    return "restarting" if any(history.attempt > 0 for history in alive) else "starting"


def _host(name: str, view: View | DdpctlError | None, state: RunState) -> HostStatus:
    if isinstance(view, DdpctlError):
        return HostStatus(name, "unreachable", view.findings[0].message)
    if view is None:
        return HostStatus(name, "starting") if state == "starting" else HostStatus(name, "none", "no record of the run")
    if view.alive:
        return HostStatus(name, state)
    ended = view.history.ended
    if ended is None:
        return HostStatus(name, "lost", "its supervisor is gone and recorded no end")
    survivors = ", ".join(map(str, ended.survivors))
    detail = f"these outlived SIGKILL: pid {survivors}" if survivors else None
    return HostStatus(name, ended.verdict.state, detail)


def _ranks(
    plan: RunPlan, views: Mapping[str, View], hosts: tuple[HostStatus, ...], attempt: int
) -> tuple[RankStatus, ...]:
    planned = plan.ranks()
    elastic = plan.policy.min_hosts is not None
    found = []
    for host in hosts:
        view = views.get(host.name)
        lives = view.history.lives if view and view.history.attempt == attempt else {}
        numbers = [int(source) for source in lives if is_rank(source)]
        # In an elastic run the ranks of a host that has left now belong to others.
        if elastic and any(other.alive for other in views.values()) and not (view and view.alive):
            continue
        for rank in numbers if elastic else planned.get(host.name, ()):
            found.append(_rank(rank, host, view, lives.get(str(rank), Life())))
    return tuple(sorted(found, key=lambda rank: rank.rank))


def _rank(rank: int, host: HostStatus, view: View | None, life: Life) -> RankStatus:
    if view is None:
        return RankStatus(rank, host.name, host.state)
    spawned, exited = life.spawned, life.exited
    state: RankState
    if exited:
        failed = Ending(host.name, exited).failed
        state = "failed" if failed else "stopped" if exited.ended_by_us else "succeeded"
    elif view.alive:
        state = "running" if spawned else "starting"
    else:
        state = "lost" if host.state == "lost" else "stopped"
    until = exited.time if exited else view.now if view.alive else None
    vitals = (view.vitals or {}).get(str(rank), Vitals())
    return RankStatus(
        rank=rank,
        host=host.name,
        state=state,
        pid=spawned.process.pid if spawned else None,
        exit_code=exited.code if exited else None,
        signal=exited.signal if exited else None,
        uptime=round(max(0.0, until - spawned.time), 2) if spawned and until else None,
        cpu_percent=vitals.cpu_percent,
        memory_bytes=vitals.memory_bytes,
        gpu_percent=vitals.gpu_percent,
        gpu_memory_bytes=vitals.gpu_memory_bytes,
        last_line=vitals.last_line,
        last_line_age=round(max(0.0, view.now - vitals.last_line_time), 2) if vitals.last_line_time else None,
        reached_master=life.reached,
    )


def _cause(verdict: Verdict, views: Mapping[str, View], attempt: int, left_out: LeftOut) -> Cause:
    endings = [
        Ending(host, life.exited, view.workdir)
        for host, view in views.items()
        if view.history.attempt == attempt
        for life in view.history.lives.values()
        if life.exited
    ]
    if verdict.trouble:
        return group_cause(verdict.trouble)
    if verdict.reason == "hang":
        return hang_cause(_dumped(views), verdict.detail)
    if verdict.reason == "files":
        summary = f"{verdict.host} cannot get the shared files: {verdict.detail}"
        return Cause(verdict.host, None, summary, "mend that, and start again; no file was lost", "launch", summary)
    if verdict.reason == "lost":
        # A rank's failure is the cause only if it came before the loss, and no restart was due.
        earlier = [e for e in endings if _failed_before(e, verdict.since)]
        policy = next(iter(views.values())).plan.policy
        if not earlier or attempt < policy.max_restarts:
            hurt = tuple(sorted(e.rank for e in endings if e.is_victim and e.rank is not None))
            remedy = "check the host and its network; the next start clears what it left"
            summary = f"{verdict.host} was lost: {verdict.detail}"
            return Cause(verdict.host, None, summary, remedy, "lost", summary, victims=hurt)
    failure = verdict.failure
    if failure and failure.host not in views and not failure.victim:
        summary = f"exited with code {failure.code}"
        headline = f"{wording.process(failure.source)} on {failure.host} {summary}; its log cannot be reached"
        rank = rank_of(failure.source)
        return Cause(failure.host, rank, summary, None, "rank", headline, exit_code=failure.code or 1)
    return find_cause(endings, left_out) or Cause(None, None, "no host that answered knows why", headline="it failed")


def _failed_before(ending: Ending, time: float | None) -> bool:
    return ending.suspicion is Suspicion.FAILED and time is not None and ending.exited.began < time


def _dumped(views: Mapping[str, View]) -> list[StackGroup]:
    dumps = {
        (host, int(source)): stack
        for host, view in views.items()
        if view.history.dumped
        for source, stack in view.history.dumped.stacks.items()
    }
    return group_stacks(dumps, {host: view.workdir for host, view in views.items()})

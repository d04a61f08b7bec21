"""From a snapshot to the status that SSH hosts give too. Pure."""

from collections.abc import Mapping, Sequence

from launcher.contract import pods as notes
from launcher.contract.sources import is_rank
from launcher.contract.status import Endpoint, HostStatus, RankState, RankStatus, RunState, RunStatus
from launcher.diagnose.cause import Ending, LeftOut
from launcher.kube.cause import find_cause, hung_stacks
from launcher.kube.logs import Line
from launcher.kube.snapshot import Pod, Snapshot, condition, unix_time
from launcher.kube.troubles import why_dead, why_pending

_BEFORE_THE_RANKS = (notes.WAITING, notes.FOUND, notes.REACHED)
_PHASE_NOTES = (*_BEFORE_THE_RANKS, notes.STARTED, notes.ENDING, notes.HUNG, notes.SPOKE)


def describe(job: str, snapshot: Snapshot, tails: Mapping[int, Sequence[Line]], left_out: LeftOut) -> RunStatus:
    """The job's status. `tails` holds the last lines of each index's log, where they could be read."""
    settings = snapshot.settings
    attempts = [pod.report.attempt for pod in snapshot.pods if pod.report]
    attempt = max([0, *attempts, *(tail[-1].attempt for tail in tails.values() if tail)])
    hosts = [_host(snapshot, index, tails.get(index, ())) for index in range(settings.nodes)]
    state = _state(snapshot, hosts, attempt)
    started = unix_time(snapshot.job["metadata"]["creationTimestamp"])
    final = condition(snapshot.job, "Complete") or snapshot.failure
    ended = unix_time(final["lastTransitionTime"]) if final else snapshot.now
    return RunStatus(
        job=job,
        state=state,
        attempt=attempt,
        master=Endpoint(settings.master, settings.master_port),
        hosts=tuple(hosts),
        ranks=tuple(
            _rank(snapshot, rank, host, snapshot.latest.get(index), tails.get(index, ()))
            for index, host in enumerate(hosts)
            for rank in settings.ranks(index)
        ),
        cause=find_cause(snapshot, left_out) if state == "failed" else None,
        run=snapshot.run,
        started=started,
        duration=max(0.0, ended - started),
        hang=tuple(hung_stacks(snapshot)),
        notes=() if snapshot.end else tuple(_remedies(snapshot)),
        **settings.source._asdict(),
    )


def is_hung(tails: Mapping[int, Sequence[Line]]) -> bool:
    return any(_phase_note(tail).startswith(notes.HUNG) for tail in tails.values())


def _phase_note(tail: Sequence[Line]) -> str:
    """The supervisor's latest note on what the pod is doing, unless a rank has written since."""
    for line in reversed(tail):
        if is_rank(line.source):
            break
        if line.source == "ddpctl" and line.text.startswith(_PHASE_NOTES):
            return line.text
    return ""


def _state(snapshot: Snapshot, hosts: Sequence[HostStatus], attempt: int) -> RunState:
    if snapshot.end:
        return snapshot.end
    states = {host.state for host in hosts}
    given_up = any(pod.report and pod.report.outcome.kind in ("failed", "hang") for pod in snapshot.pods)
    if snapshot.stopping or snapshot.failure or given_up:
        return "stopping"
    if "failed" in states:
        return "restarting" if snapshot.settings.max_restarts else "stopping"
    if "starting" in states:
        return "restarting" if attempt else "starting"
    return "running"


def _host(snapshot: Snapshot, index: int, tail: Sequence[Line]) -> HostStatus:
    name, pod = snapshot.settings.host(index), snapshot.latest.get(index)
    if not pod and (snapshot.end or snapshot.stopping or snapshot.failure):
        return HostStatus(name, "succeeded" if snapshot.end == "succeeded" else "stopped", "its pod was deleted")
    if not pod or pod.phase == "Pending":
        trouble = why_pending(snapshot, index)
        return HostStatus(name, "starting", str(trouble or ("Pending" if pod else "its pod is not created yet")))
    where = f"on {pod.node}"
    if pod.phase == "Succeeded":
        return HostStatus(name, "succeeded", where)
    if pod.phase == "Failed":
        trouble = why_dead(pod)
        no_rank_failed = (
            not trouble and pod.report and not any(Ending(name, exited).failed for exited in pod.report.exits)
        )
        stopped = no_rank_failed and pod.report and pod.report.outcome.kind in ("failed", "hang", "lost", "terminated")
        return HostStatus(name, "stopped" if stopped else "failed", f"{trouble}, {where}" if trouble else where)
    if pod.phase == "Unknown" or snapshot.end:
        return HostStatus(name, "unreachable", f"{pod.node} does not report")
    waiting = _phase_note(tail).startswith(_BEFORE_THE_RANKS)
    return HostStatus(name, "stopping" if snapshot.stopping else "starting" if waiting else "running", where)


def _rank(snapshot: Snapshot, rank: int, host: HostStatus, pod: Pod | None, tail: Sequence[Line]) -> RankStatus:
    status = RankStatus(rank, host.name, "running" if host.state == "stopping" else host.state)
    if last := next((line for line in reversed(tail) if line.source == str(rank)), None):
        status = status._replace(last_line=last.text, last_line_age=max(0.0, snapshot.now - unix_time(last.stamp)))
    if not pod:
        return status
    if pod.report and (exited := next((e for e in pod.report.exits if e.source == str(rank)), None)):
        state: RankState = (
            "failed" if Ending(host.name, exited).failed else "stopped" if exited.ended_by_us else "succeeded"
        )
        return status._replace(state=state, exit_code=exited.code, signal=exited.signal)
    if status.state == "running" and (since := pod.container("running").get("startedAt")):
        return status._replace(uptime=max(0.0, snapshot.now - unix_time(since)))
    if pod.report:
        return (
            status._replace(state="succeeded", exit_code=0)
            if pod.phase == "Succeeded"
            else status._replace(state="stopped")
        )
    return status._replace(exit_code=pod.container("terminated").get("exitCode"))


def _remedies(snapshot: Snapshot) -> list[str]:
    troubles = filter(None, (why_pending(snapshot, index) for index in range(snapshot.settings.nodes)))
    return list(dict.fromkeys(f"{trouble.reason}: {trouble.remedy}" for trouble in troubles if trouble.remedy))

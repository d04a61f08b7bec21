"""A pod's termination message, from the history that its supervisor recorded."""

from __future__ import annotations

from launcher.contract import wording
from launcher.contract.history import Exited, History, Verdict
from launcher.contract.pods import Outcome, PodReport, PodSettings
from launcher.contract.sources import is_rank
from launcher.contract.victims import is_victim
from launcher.host.pod.output import dial_failure


def report_of(settings: PodSettings, index: int, history: History, verdict: Verdict, *, terminated: bool) -> PodReport:
    exits = sorted((life.exited for life in history.lives.values() if life.exited), key=_culprit_first)
    outcome = Outcome("terminated") if terminated else _outcome(settings, index, history, verdict)
    return PodReport(outcome, max(history.attempt, 0), tuple(exits))


def _outcome(settings: PodSettings, index: int, history: History, verdict: Verdict) -> Outcome:
    indexes = {settings.host(number): number for number in range(settings.nodes)}
    if verdict.state != "failed":
        return Outcome("succeeded" if verdict.state == "succeeded" else "terminated")
    if verdict.reason == "hang":
        return Outcome("hang", (), verdict.detail)
    if verdict.trouble:
        return Outcome("failed", trouble=verdict.trouble)
    if verdict.reason == "rank":
        return Outcome("failed", (indexes[verdict.failure.host],) if verdict.failure else ())
    if verdict.reason == "files":
        return Outcome("files", (indexes[verdict.host or settings.host(0)],), verdict.detail)
    if verdict.absent:
        return Outcome("absent", tuple(indexes[host] for host in verdict.absent))
    dialled = history.dialled
    if dialled and dialled.outcome != "ok" and not history.orders:
        limit = wording.duration(settings.start_timeout)
        detail = f"{settings.master} {dial_failure(dialled, settings.hub_port)} in {limit} ({dialled.error})"
        return Outcome("port" if dialled.address else "dns", (index,), detail)
    return Outcome("lost", (indexes[verdict.host or settings.host(0)],), verdict.detail)


def _culprit_first(exited: Exited) -> tuple[bool, bool, bool, bool, float]:
    """A sort key. The message has little room, and the last exits are the first to be left out of it."""
    only_stopped = exited.ended_by_us and not exited.onset
    return exited.code == 0, only_stopped, not is_rank(exited.source), is_victim(exited.stderr), exited.began

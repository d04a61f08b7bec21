"""The hub's logic. It does no I/O and reads no clock: reports and times go in, and orders come out."""

from __future__ import annotations

from typing import Literal

from launcher.contract import wording
from launcher.contract.groups import GroupTrouble
from launcher.contract.history import VANISHED, Action, Failure, Verdict
from launcher.contract.orders import CUT_SLACK, Order, Report
from launcher.contract.plan import RunPlan
from launcher.contract.sharing import ShareOrder
from launcher.host.supervisor.hub import rounds
from launcher.host.supervisor.hub.groups import find_leaver, find_trouble

CULPRIT_WAIT = 1.2  # after a failure that looks like a victim's, for the culprit's own report
SILENT_AFTER = 5.0
REDIAL_WAIT = 1.0  # a firewall may reset a connection, and then its supervisor dials again at once
STALLED_AFTER = 20.0
DUMP_WAIT = 10.0
TROUBLE_WAIT = 3.0  # for which a fault of the process group must last before it counts
MAX_BACKOFF = 30.0
MAX_JOIN_MARGIN = 30.0

# Each attempt goes through these in order. While leading, only the first host runs. Resting is the back-off.
# A job with shared paths is closing, after its last attempt, until all hosts have its files.
Stage = Literal["joining", "leading", "running", "halting", "resting", "closing"]


class Decider:
    """Decides when attempts start and end.

    With `Policy.host_wait`, a lost host costs one restart, which begins once the host is back or replaced. That holds
    for the hub's own host too: a new decider learns from the others' reports which attempt was the last.
    """

    def __init__(self, plan: RunPlan, now: float) -> None:
        self._policy = plan.policy
        self._first = plan.hub_host
        self._coordinators = {host for host, procs in plan.procs.items() if not procs}
        self._heard = dict.fromkeys(plan.procs, now)
        self._reports: dict[str, Report] = {}
        self._closed: dict[str, float] = {}
        self._back: dict[str, float] = {}  # when a host's last silence ended
        self._dropped: dict[str, Verdict] = {}
        self._awaited: dict[str, Verdict] = {}  # lost hosts that may come back, and how each was lost
        self._stage: Stage = "joining"
        self._stage_began = now
        self._attempt = 0
        self._failure_seen: float | None = None
        self._first_reached: float | None = None
        self._pending: Verdict | None = None  # why the attempt is being halted
        self._ranks = sum(plan.procs.values())
        self._trouble: GroupTrouble | None = None
        self._trouble_since = now
        self._dump = 0
        self._hung_since: float | None = None
        self._notes: tuple[str, ...] = ()
        self._share: ShareOrder | None = None
        self._round = 0  # rises between rounds, so that one that was broken off begins anew on every host
        self._outcome: Verdict | None = None  # while closing
        self.verdict: Verdict | None = None

    def admit(self, host: str, now: float) -> bool:
        """Whether a newly started supervisor may take part. One that replaces another proves that the other is lost."""
        if self._policy.min_hosts is not None:
            self._dropped.pop(host, None)
            return True
        if host not in self._reports:
            return host in self._heard
        if self._policy.host_wait is None:
            return False
        if self.verdict is None:
            self._lose(self._loss(host)._replace(detail=VANISHED), now)
        return True

    def hear(self, host: str, report: Report, now: float) -> None:
        if host not in self._dropped:
            if host in self._reports and now - self._heard[host] > SILENT_AFTER:
                self._back[host] = now
            self._heard[host], self._reports[host] = now, report
            self._closed.pop(host, None)
            if self._awaited.pop(host, None):
                self._back[host] = now

    def closed(self, host: str, now: float) -> None:
        """Note that the host closed its connection, as happens when a supervisor dies."""
        if host in self._reports:
            self._closed.setdefault(host, now)

    def order(self, host: str) -> Order:
        verdict = self.verdict or self._dropped.get(host)
        if verdict:
            return Order("finish", self._attempt, verdict=verdict)
        report = self._reports.get(host)
        if self._stage == "joining" and report and report.has_attempt:  # from before the host or the hub was lost
            return Order("halt", report.attempt, restart=True, notes=self._notes)
        return Order(
            action=self._action(host),
            attempt=self._attempt,
            restart=self._stage == "halting" and self._may_restart(),
            dump=self._dump,
            hung=self._hung_since is not None,
            notes=self._notes,
            hosts=len(self._heard.keys() - self._coordinators) if self._policy.min_hosts else 0,
            share=self._share,
        )

    def advance(self, now: float) -> None:
        if self.verdict is None:
            self._drop_leavers(now)
            self.verdict = self._stopped()
        for host in self._heard:
            if self.verdict is None and self._missing(host, now) and not self._may_leave(host, now):
                self._lose(self._loss(host), now)
        steps = {
            "joining": self._while_joining,
            "leading": self._while_leading,
            "running": self._while_running,
            "halting": self._while_halting,
            "resting": self._while_resting,
            "closing": self._while_closing,
        }
        if self._policy.shared:
            if not (self._share and self._share.round):
                self._round += 1
            self._share = rounds.share_order(self._reports, None)
        stage = None
        while self.verdict is None and stage != self._stage:
            stage = self._stage
            steps[stage](now)
        self._notes = self._take_notes(now)

    def _action(self, host: str) -> Action:
        if self._stage == "running" or (self._stage == "leading" and host == self._first):
            return "run"
        return "halt" if self._stage == "halting" else "wait"

    def _while_joining(self, now: float) -> None:
        reports = self._reports.values()
        self._attempt = max([self._attempt, *(report.attempt + 1 for report in reports)])
        stuck = next((host for host, report in self._reports.items() if report.survivors), None)
        if self._attempt > self._policy.max_restarts:  # the others ran the last attempt under an earlier hub
            self._attempt -= 1
            self.verdict = Verdict("failed", "lost", self._first, VANISHED)
        elif stuck:
            self.verdict = Verdict("failed", "lost", stuck, "a process of the last attempt outlived SIGKILL")
        elif not self._absent() and not self._closed and not any(report.has_attempt for report in reports):
            if self._share:
                self._share = rounds.share_order(self._reports, f"before {self._attempt}.{self._round}")
                self.verdict = rounds.failure_in(self._share)
            if self._share is None or (rounds.is_over(self._share) and not self.verdict):
                self._enter("leading", now)

    def _while_leading(self, now: float) -> None:
        report = self._current().get(self._first)
        if report and report.phase != "spawning":
            self._enter("running", now)

    def _while_running(self, now: float) -> None:
        reports = self._current()
        failure = self._failure()
        trouble = self._lasting_trouble(reports, now)
        if failure:
            self._failure_seen = self._failure_seen or now
            if not failure.victim or now - self._failure_seen >= CULPRIT_WAIT:
                self._halt(Verdict("failed", "rank"), now)
        elif cut_off := self._halted_unasked(reports):
            detail = f"it could not reach {self._first} for more than {wording.duration(self._policy.peer_timeout)}"
            self._halt(Verdict("failed", "lost", cut_off, detail, now), now)
        elif trouble and trouble.certain:
            self._halt(Verdict("failed", "group", trouble=trouble), now)
        elif self._finished(reports):
            self._conclude(Verdict("succeeded"), now)
        else:
            self._watch_for_a_hang(reports, now)

    def _lasting_trouble(self, reports: dict[str, Report], now: float) -> GroupTrouble | None:
        """What is wrong with the process group, once that has lasted or the ranks have finished with it."""
        calls = [call for report in reports.values() for call in report.calls]
        formed = any(report.formed for report in reports.values())
        is_elastic = self._policy.min_hosts is not None  # its group changes under torchrun's own eyes
        found = find_trouble(calls, self._ranks, formed=formed) if calls and not is_elastic else None
        if formed and not found and not is_elastic:
            left = {rank: host for host, report in reports.items() for rank in report.left}
            found = find_leaver(calls, left, self._ranks)
        if (found and found.headline) != (self._trouble and self._trouble.headline):
            self._trouble_since = now
        self._trouble = found
        return found if now - self._trouble_since >= TROUBLE_WAIT or self._finished(reports) else None

    def _halted_unasked(self, reports: dict[str, Report]) -> str | None:
        """A host that took the hub for lost and ended its ranks, just before the hub would have said so of it."""
        waits = self._policy.host_wait is not None
        return next((host for host, report in reports.items() if waits and report.phase in ("halting", "gone")), None)

    def _finished(self, reports: dict[str, Report]) -> bool:
        done = {host for host, report in reports.items() if report.phase == "done"}
        if self._policy.min_hosts is not None and done - self._coordinators:
            # They would wait for a group that will never form again.
            done |= {host for host, report in reports.items() if report.arriving}
        return done == self._heard.keys()

    def _while_halting(self, now: float) -> None:
        expected = [host for host in self._reports if not self._may_leave(host, now)]
        gone = {host for host, report in self._current().items() if report.phase == "gone"}
        if gone.issuperset(expected):
            assert self._pending
            if self._may_restart():
                self._enter("resting", now)
            else:
                self._conclude(self._pending._replace(failure=self._failure()), now)

    def _conclude(self, verdict: Verdict, now: float) -> None:
        if self._share and not self._absent():
            self._outcome = verdict
            self._enter("closing", now)
        else:
            self.verdict = verdict

    def _while_closing(self, now: float) -> None:
        """The outcome stands even if a host fails to get the files, or is lost."""
        assert self._outcome
        self._share = rounds.share_order(self._reports, "end", succeeded=self._outcome.state == "succeeded")
        if rounds.is_over(self._share) or any(self._missing(host, now) for host in self._heard):
            self.verdict = self._outcome

    def _while_resting(self, now: float) -> None:
        if now - self._stage_began >= min(2**self._attempt, MAX_BACKOFF):
            self._attempt += 1
            self._failure_seen = self._first_reached = self._hung_since = self._pending = self._trouble = None
            self._enter("joining", now)

    def _watch_for_a_hang(self, reports: dict[str, Report], now: float) -> None:
        quiet = [report.quiet for report in reports.values() if report.quiet is not None]
        idle = any(report.api_healthy for report in reports.values())
        if not quiet or min(quiet) < self._policy.hang_after or idle:
            self._hung_since = None
        elif self._silent(now):
            return  # a silent host's last report may be out of date
        elif self._hung_since is None:
            self._hung_since, self._dump = now, self._dump + 1
        elif self._policy.on_hang != "report" and (
            all(report.dumped >= self._dump for report in reports.values()) or now - self._hung_since > DUMP_WAIT
        ):
            self._halt(Verdict("failed", "hang", detail=wording.duration(self._policy.hang_after)), now)

    def _stopped(self) -> Verdict | None:
        if not any(report.stop for report in self._reports.values()):
            return None
        if self._outcome:
            return self._outcome
        failure = self._failure()
        # A stop makes victims of ranks that it has not reached yet; only an earlier, real failure outweighs it.
        if self._pending and not self._may_restart() and not (failure and failure.victim):
            return self._pending._replace(failure=failure)
        return Verdict("stopped")

    def _lose(self, loss: Verdict, now: float) -> None:
        """End the run, or else halt the attempt and wait for the host to come back."""
        if self._outcome:
            self.verdict = self._outcome
            return
        host = loss.host
        may_wait = self._policy.host_wait is not None and (self._stage == "joining" or self._may_restart())
        if not may_wait or host not in self._reports:
            self.verdict = loss
            return
        del self._reports[host]
        self._closed.pop(host, None)
        self._awaited[host], self._heard[host] = loss, now
        if self._stage in ("leading", "running"):
            self._halt(loss, now)

    def _loss(self, host: str) -> Verdict:
        timeout = wording.duration(self._timeout(host))
        if earlier := self._awaited.get(host):
            detail = f"{earlier.detail}, and it did not come back within {timeout}"
            return earlier._replace(detail=detail, absent=self._absent())
        if host not in self._reports:
            detail = f"its supervisor did not join within {timeout}"
        elif host in self._closed:
            detail = VANISHED
        else:
            detail = f"it was silent for more than {timeout}"
        return Verdict("failed", "lost", host, detail, self._heard[host], self._failure(), self._absent())

    def _drop_leavers(self, now: float) -> None:
        """An elastic run goes on without a host, as long as enough are left."""
        if self._policy.min_hosts is None or self._stage != "running":
            return
        for host, report in list(self._reports.items()):
            spare = len(set(self._heard) - self._coordinators) > self._policy.min_hosts
            if spare and host != self._first and (report.failure or self._missing(host, now)):
                failed = Verdict("failed", "rank", failure=report.failure)
                self._dropped[host] = failed if report.failure else self._loss(host)
                del self._heard[host], self._reports[host]

    def _take_notes(self, now: float) -> tuple[str, ...]:
        timeout = wording.duration(self._policy.peer_timeout)
        notes = [f"{host} has gone silent; it counts as lost after {timeout}" for host in self._silent(now)]
        if self._stage == "joining" and now - self._stage_began > SILENT_AFTER and (absent := self._absent()):
            limit = wording.duration(self._timeout(absent[0]))
            what = "come back" if self._awaited else "join"
            notes.append(f"still waiting for {wording.some(absent)} to {what}; the run fails after {limit}")
        if self._share and self._share.round and now - self._stage_began > SILENT_AFTER:
            notes.append("the hosts are copying shared files from each other")
        notes += [f"{host} answers again" for host, at in self._back.items() if now - at < SILENT_AFTER]
        notes += [f"{host} has left the job; `ddpctl join {host}` brings it back" for host in self._dropped]
        reports = self._current().values()
        if self._stage == "running" and any(report.reached for report in reports):
            self._first_reached = self._first_reached or now
            waiting = [rank for report in reports for rank in report.waiting]
            if waiting and now - self._first_reached >= min(STALLED_AFTER, self._policy.hang_after):
                notes.append(f"start-up is stalled: still waiting for {wording.ranks(waiting)} to reach rank 0")
        elif self._hung_since and not self._first_reached and sum(len(report.waiting) for report in reports) > 1:
            notes.append(
                "no rank has reached rank 0; if the job uses torch.distributed, rank 0 has not opened its port"
            )
        if (doubt := self._trouble) and not doubt.certain and now - self._trouble_since >= TROUBLE_WAIT:
            notes.append("\n  ".join([f"{doubt.headline}: {doubt.summary}", *doubt.places, f"fix: {doubt.remedy}"]))
        if self._stage == "resting":
            notes.append(f"{self._why_halted()}: restart {self._attempt + 1} of {self._policy.max_restarts}")
        return tuple(notes)

    def _why_halted(self) -> str:
        failure = self._failure()
        lost = next(iter(self._awaited), None) or (self._pending and self._pending.host)
        if lost and (failure is None or failure.victim):
            return f"{lost} was lost"
        if self._pending and self._pending.trouble:
            return self._pending.trouble.summary
        if failure is None:
            return "the job hung" if self._pending and self._pending.reason == "hang" else "a host was lost"
        return f"{wording.process(failure.source)} on {failure.host} {'lost a peer' if failure.victim else 'failed'}"

    def _absent(self) -> tuple[str, ...]:
        return tuple(host for host in self._heard if host not in self._reports)

    def _silent(self, now: float) -> list[str]:
        return [host for host in self._reports if now - self._heard[host] > SILENT_AFTER]

    def _timeout(self, host: str) -> float:
        """How long the hub may go without hearing from this host."""
        policy = self._policy
        if host in self._awaited and policy.host_wait is not None:
            return policy.host_wait
        if host not in self._reports and policy.join_timeout is not None:
            return policy.join_timeout
        return policy.peer_timeout

    def _missing(self, host: str, now: float) -> bool:
        dead = now - self._closed.get(host, now) > REDIAL_WAIT
        margin = CUT_SLACK
        if host not in self._reports and self._policy.join_timeout is not None:
            # A host that runs and cannot get through knows more about why, so it is to give up first.
            margin += min(MAX_JOIN_MARGIN, self._policy.join_timeout / 2)
        return dead or now - self._heard[host] > self._timeout(host) + margin

    def _may_leave(self, host: str, now: float) -> bool:
        """Whether the host has gone after its ranks exited with 0, and no restart needs it."""
        report = self._reports.get(host)
        may_be_recalled = self._pending is not None or self._policy.host_wait is not None
        needed = host in self._coordinators or (may_be_recalled and self._may_restart())
        return bool(report and report.phase == "done" and not needed and self._missing(host, now))

    def _may_restart(self) -> bool:
        stop_on_hang = self._pending and self._pending.reason == "hang" and self._policy.on_hang == "stop"
        repeats = self._pending and self._pending.trouble and self._pending.trouble.repeats
        if stop_on_hang or repeats or any(report.survivors for report in self._reports.values()):
            return False
        return self._policy.min_hosts is None and self._attempt < self._policy.max_restarts

    def _current(self) -> dict[str, Report]:
        return {host: report for host, report in self._reports.items() if report.attempt == self._attempt}

    def _failure(self) -> Failure | None:
        failures = [report.failure for report in self._current().values() if report.failure]
        return min(failures, key=lambda failure: (failure.victim, failure.time), default=None)

    def _halt(self, why: Verdict, now: float) -> None:
        self._pending = why
        self._enter("halting", now)

    def _enter(self, stage: Stage, now: float) -> None:
        self._stage, self._stage_began = stage, now

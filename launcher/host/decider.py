"""The hub's logic. It does no I/O and reads no clock: reports and times go in, and orders come out."""

from __future__ import annotations

from launcher.contract import wording
from launcher.contract.history import VANISHED, Failure, Verdict
from launcher.contract.orders import CUT_SLACK, Order, Report
from launcher.contract.plan import RunPlan

LINGER = 1.2  # how long a failure that looks like a victim's waits for the culprit to show itself
SILENT_AFTER = 5.0
REDIAL_WAIT = 1.0  # a firewall may reset a connection, and then its supervisor dials again at once
STALLED_AFTER = 20.0
DUMP_WAIT = 10.0
MAX_BACKOFF = 30.0


class Decider:
    """Stages: joining, then for each attempt leading (only the first host runs), running, halting and resting."""

    def __init__(self, plan: RunPlan, now: float) -> None:
        self._policy = plan.policy
        self._first = plan.hub_host
        self._coordinators = {host for host, procs in plan.procs.items() if not procs}
        self._heard = dict.fromkeys(plan.procs, now)
        self._reports: dict[str, Report] = {}
        self._closed: dict[str, float] = {}
        self._back: dict[str, float] = {}  # when a host's last silence ended
        self._dropped: dict[str, Verdict] = {}
        self._stage, self._stage_began = "joining", now
        self._attempt = 0
        self._failure_seen: float | None = None
        self._first_reached: float | None = None
        self._pending: Verdict | None = None  # why the attempt is being halted
        self._dump = 0
        self._hung_since: float | None = None
        self._notes: tuple[str, ...] = ()
        self.verdict: Verdict | None = None

    def admit(self, host: str) -> bool:
        """Whether a newly started supervisor may take part."""
        if self._policy.min_hosts is None:
            return host in self._heard and host not in self._reports
        self._dropped.pop(host, None)
        return True

    def hear(self, host: str, report: Report, now: float) -> None:
        if host not in self._dropped:
            if host in self._reports and now - self._heard[host] > SILENT_AFTER:
                self._back[host] = now
            self._heard[host], self._reports[host] = now, report
            self._closed.pop(host, None)

    def closed(self, host: str, now: float) -> None:
        """Its connection was closed from the other end, as the death of a supervisor does."""
        self._closed.setdefault(host, now)

    def order(self, host: str) -> Order:
        verdict = self.verdict or self._dropped.get(host)
        if verdict:
            return Order("finish", self._attempt, verdict=verdict)
        action = {"running": "run", "halting": "halt", "leading": "run" if host == self._first else "wait"}
        return Order(
            action=action.get(self._stage, "wait"),
            attempt=self._attempt,
            restart=self._stage == "halting" and self._may_restart(),
            dump=self._dump,
            hung=self._hung_since is not None,
            notes=self._notes,
            hosts=len(self._heard.keys() - self._coordinators) if self._policy.min_hosts else 0,
        )

    def advance(self, now: float) -> None:
        if self.verdict is None:
            self._drop_leavers(now)
            self.verdict = self._stopped() or self._lost(now)
        stage = None
        while self.verdict is None and stage != self._stage:
            stage = self._stage
            getattr(self, f"_while_{stage}")(now)
        self._notes = self._take_notes(now)

    def _while_joining(self, now: float) -> None:
        if len(self._reports) == len(self._heard):
            self._enter("leading", now)

    def _while_leading(self, now: float) -> None:
        report = self._current().get(self._first)
        if report and report.phase != "spawning":
            self._enter("running", now)

    def _while_running(self, now: float) -> None:
        reports = self._current()
        failure = self._failure()
        if failure:
            self._failure_seen = self._failure_seen or now
            if not failure.victim or now - self._failure_seen >= LINGER:
                self._halt(Verdict("failed", "rank"), now)
        elif self._finished(reports):
            self.verdict = Verdict("succeeded")
        else:
            self._watch_for_a_hang(reports, now)

    def _finished(self, reports: dict[str, Report]) -> bool:
        done = {host for host, report in reports.items() if report.phase == "done"}
        if self._policy.min_hosts is not None and done - self._coordinators:
            # They would wait for a group that will never form again.
            done |= {host for host, report in reports.items() if report.arriving}
        return done == self._heard.keys()

    def _while_halting(self, now: float) -> None:
        expected = [host for host in self._heard if not self._excused(host, now)]
        gone = {host for host, report in self._current().items() if report.phase == "gone"}
        if gone.issuperset(expected):
            assert self._pending
            if self._may_restart():
                self._enter("resting", now)
            else:
                self.verdict = self._pending._replace(failure=self._failure())

    def _while_resting(self, now: float) -> None:
        if now - self._stage_began >= min(2**self._attempt, MAX_BACKOFF) and not self._closed:
            self._attempt += 1
            self._failure_seen = self._first_reached = self._hung_since = self._pending = None
            self._enter("leading", now)

    def _watch_for_a_hang(self, reports: dict[str, Report], now: float) -> None:
        quiet = [report.quiet for report in reports.values() if report.quiet is not None]
        idle = any(report.api_healthy for report in reports.values())
        if not quiet or min(quiet) < self._policy.hang_after or idle:
            self._hung_since = None
        elif self._silent(now):
            return  # what a silent host last said proves nothing
        elif self._hung_since is None:
            self._hung_since, self._dump = now, self._dump + 1
        elif self._policy.on_hang != "report" and (
            all(report.dumped >= self._dump for report in reports.values()) or now - self._hung_since > DUMP_WAIT
        ):
            self._halt(Verdict("failed", "hang", detail=wording.duration(self._policy.hang_after)), now)

    def _stopped(self) -> Verdict | None:
        if not any(report.stop for report in self._reports.values()):
            return None
        failure = self._failure()
        # A stop makes victims of ranks that it has not reached yet; only an earlier, real failure outweighs it.
        if self._pending and not self._may_restart() and not (failure and failure.victim):
            return self._pending._replace(failure=failure)
        return Verdict("stopped")

    def _lost(self, now: float) -> Verdict | None:
        for host in self._heard:
            if self._missing(host, now) and not self._excused(host, now):
                return self._loss(host)
        return None

    def _loss(self, host: str) -> Verdict:
        timeout = wording.duration(self._policy.peer_timeout)
        if host not in self._reports:
            detail = f"its supervisor did not join within {timeout}"
        elif host in self._closed:
            detail = VANISHED
        else:
            detail = f"it was silent for more than {timeout}"
        return Verdict("failed", "lost", host, detail, self._heard[host], self._failure())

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
        absent = [host for host in self._heard if host not in self._reports]
        if self._stage == "joining" and now - self._stage_began > SILENT_AFTER:
            notes.append(f"still waiting for {wording.some(absent)} to join; the run fails after {timeout}")
        notes += [f"{host} answers again" for host, at in self._back.items() if now - at < SILENT_AFTER]
        notes += [f"{host} has left the job; `ddpctl join {host}` brings it back" for host in self._dropped]
        reports = self._current().values()
        if self._stage == "running" and any(report.reached for report in reports):
            self._first_reached = self._first_reached or now
            waiting = [rank for report in reports for rank in report.waiting]
            if waiting and now - self._first_reached >= min(STALLED_AFTER, self._policy.hang_after):
                notes.append(f"start-up is stalled: still waiting for {wording.ranks(waiting)} to reach rank 0")
        elif self._hung_since and not self._first_reached and sum(len(report.waiting) for report in reports) > 1:
            notes.append("no rank has reached rank 0; if the others wait for it, it has not opened its port")
        if self._stage == "resting":
            failure, what = self._failure(), "the job hung"
            if failure:
                how = "lost a peer" if failure.victim else "failed"
                what = f"{wording.process(failure.source)} on {failure.host} {how}"
            notes.append(f"{what}: restart {self._attempt + 1} of {self._policy.max_restarts}")
        return tuple(notes)

    def _silent(self, now: float) -> list[str]:
        return [host for host in self._reports if now - self._heard[host] > SILENT_AFTER]

    def _missing(self, host: str, now: float) -> bool:
        dead = now - self._closed.get(host, now) > REDIAL_WAIT
        return dead or now - self._heard[host] > self._policy.peer_timeout + CUT_SLACK

    def _excused(self, host: str, now: float) -> bool:
        """A host may go away once its ranks have ended well, unless they are needed again."""
        report = self._reports.get(host)
        needed = host in self._coordinators or (self._pending is not None and self._may_restart())
        return bool(report and report.phase == "done" and not needed and self._missing(host, now))

    def _may_restart(self) -> bool:
        stop_on_hang = self._pending and self._pending.reason == "hang" and self._policy.on_hang == "stop"
        if stop_on_hang or any(report.survivors for report in self._reports.values()):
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

    def _enter(self, stage: str, now: float) -> None:
        self._stage, self._stage_began = stage, now

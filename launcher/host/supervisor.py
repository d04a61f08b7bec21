"""The detached process that runs one host's share of one run, on the hub's orders."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from launcher.contract import wording
from launcher.contract.history import VANISHED, Begun, Condition, Dumped, Ended, Verdict
from launcher.contract.orders import BEAT, CUT_SLACK, Order, Report
from launcher.host import system as systems
from launcher.host.attempt import Attempt
from launcher.host.link import Link
from launcher.host.recorder import Recorder
from launcher.host.rundir import JobDir, RunDir, in_use_lock, take_lock
from launcher.host.stacks import take_stacks

if TYPE_CHECKING:
    from launcher.host.workers import WorkerDoor

TICK = 0.25
UNGUIDED_HALT = 2.0  # how long after a rank's failure we wait for the hub's word


class Supervisor:
    def __init__(self, run: RunDir, secrets: dict[str, str]) -> None:
        self._run, self._plan = run, run.plan()
        self._env = {**secrets, "DDPCTL_HIDE": ",".join(secrets)} if secrets else {}
        self._recorder = Recorder(run, self._plan.run.policy.log_size, list(secrets.values()))
        self._woken = threading.Event()
        self._attempt: Attempt | None = None
        self._door: WorkerDoor | None = None
        self._skipped = -1  # an attempt that was halted before it began here
        self._signalled = False
        self._failed_at: float | None = None
        self._dumped = 0
        self._condition = Condition(0.0)
        self._hub = self._health = None
        if self._plan.host.name == self._plan.run.hub_host:
            from launcher.host.hub import Hub

            self._hub = Hub(self._plan.run)
        if self._plan.host.health_url:
            from launcher.host.health import HealthWatch

            self._health = HealthWatch(self._plan.host.health_url, self._woken.set)
        self._link = Link(self._plan, self._recorder.clock, self._woken.set)

    def run(self) -> None:
        recorder = self._recorder
        signal.signal(signal.SIGTERM, self._on_signal)
        with contextlib.suppress(OSError):  # a folder that was never synced has no lock
            self._run.system.lock(os.open(in_use_lock(self._plan.host.workdir), os.O_RDONLY), shared=True)
        identity = self._run.system.identify(os.getpid())
        assert identity
        recorder.journal.write(Begun(recorder.clock.now(), identity))
        try:
            verdict = self._follow_orders()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            verdict = Verdict("failed", "lost", self._plan.host.name, f"its supervisor crashed: {error!r}")
        self._link.close()
        if self._attempt:
            self._attempt.halt(verdict.state)
            while self._attempt.phase != "gone":
                self._pause()
                self._attempt.look_around()
        recorder.account()
        survivors = tuple(self._attempt.survivors) if self._attempt else ()
        if self._hub:
            self._hub.join()
        recorder.journal.write(Ended(recorder.clock.now(), verdict, survivors))
        recorder.journal.reserve.release()

    def _follow_orders(self) -> Verdict:
        while True:
            order = self._link.order or Order()
            if order.verdict:
                return order.verdict
            if self._run.stop_requested():
                return self._stop(order)
            if self._signalled:
                detail = "its supervisor got SIGTERM, as at a shutdown"
                return Verdict("failed", "lost", self._plan.host.name, detail, self._recorder.clock.now() - BEAT)
            if self._link.hub_gone or self._link.silence > self._plan.run.policy.peer_timeout + CUT_SLACK:
                return (self._link.order or order).verdict or self._hub_lost()
            self._obey(order)
            self._link.tell(self._report())
            self._record_condition(order)
            self._pause()

    def _obey(self, order: Order) -> None:
        attempt = self._attempt
        if order.action == "run" and (attempt is None or attempt.number < order.attempt):
            self._start(order.attempt)
        elif order.action == "halt" and (attempt is None or attempt.number < order.attempt):
            self._skipped = order.attempt
        elif attempt:
            if self._door:
                self._door.hosts_left = order.hosts
            if order.dump > self._dumped:
                self._dump(attempt, order.dump)
            if attempt.failure():
                self._failed_at = self._failed_at or time.monotonic()
            if order.action == "halt":
                attempt.halt("restart" if order.restart else "failed")
            elif self._failed_at and time.monotonic() - self._failed_at > UNGUIDED_HALT:
                attempt.halt("failed")
            attempt.look_around()

    def _start(self, number: int) -> None:
        self._failed_at = None
        if any(process.role == "worker" for process in self._plan.host.processes):
            from launcher.host.workers import WorkerDoor

            door = self._door = WorkerDoor(self._plan)
            self._attempt = Attempt(self._plan, number, self._recorder, {**self._env, **door.env}, self._woken.set)
            door.open(self._attempt)
        else:
            self._attempt = Attempt(self._plan, number, self._recorder, self._env, self._woken.set)

    def _stop(self, order: Order) -> Verdict:
        self._link.tell(self._report()._replace(stop=True))
        # The hub knows whether a failure came first. It must also hear of the stop before any rank dies of it.
        deadline = time.monotonic() + 1
        while not order.verdict and self._link.order and time.monotonic() < deadline:
            self._pause()
            order = self._link.order
        return order.verdict or Verdict("stopped")

    def _hub_lost(self) -> Verdict:
        timeout = wording.duration(self._plan.run.policy.peer_timeout)
        detail = f"{self._plan.host.name} could not reach it for more than {timeout}"
        if self._link.hub_gone:
            detail = VANISHED
        since = self._recorder.clock.now() - self._link.silence
        return Verdict("failed", "lost", self._plan.run.hub_host, detail, since)

    def _dump(self, attempt: Attempt, number: int) -> None:
        stacks = take_stacks(self._run, [child.source for child in attempt.ranks()])
        self._recorder.journal.write(Dumped(self._recorder.clock.now(), stacks))
        silence = wording.duration(self._plan.run.policy.hang_after)
        for source, stack in stacks.items():
            self._recorder.say(f"no rank has written anything for {silence}; rank {source} stands at:\n{stack}")
        self._dumped = number

    def _report(self) -> Report:
        attempt = self._attempt
        if attempt is None or attempt.number < self._skipped:
            return Report(self._skipped, "gone" if self._skipped >= 0 else "idle")
        ranks = attempt.ranks()
        return Report(
            attempt=attempt.number,
            phase=attempt.phase,
            failure=attempt.failure(),
            quiet=time.monotonic() - max(child.last_output for child in ranks) if ranks else None,
            api_healthy=bool(self._health and self._health.healthy and ranks),
            reached=attempt.reached(),
            waiting=tuple(int(child.source) for child in ranks if not child.reached),
            dumped=self._dumped,
            survivors=bool(attempt.survivors),
            arriving=bool(self._door and not self._door.used),
        )

    def _record_condition(self, order: Order) -> None:
        healthy = bool(self._health and self._health.healthy and self._attempt and self._attempt.phase == "running")
        condition = Condition(0.0, healthy, order.hung, order.notes if self._hub else ())
        if condition != self._condition:
            for note in condition.notes:
                if note not in self._condition.notes:
                    self._recorder.say(note)
            self._condition = condition
            self._recorder.journal.write(condition._replace(time=self._recorder.clock.now()))

    def _pause(self) -> None:
        self._woken.wait(TICK)
        self._woken.clear()

    def _on_signal(self, *_: object) -> None:
        self._signalled = True


def main() -> None:
    system = systems.current()
    run = RunDir(system, sys.argv[1])
    secrets = json.loads(system.receive_message())
    if take_lock(system, run.lock, 5) is None:
        sys.exit("another supervisor holds this run")
    latest = JobDir(system, os.path.dirname(os.path.dirname(run.path))).find(None)
    if latest and latest.name != run.name:
        sys.exit("a later run has begun")
    system.become_supervisor()
    Supervisor(run, secrets).run()
    os._exit(0)  # threads may be blocked on pipes that a survivor holds

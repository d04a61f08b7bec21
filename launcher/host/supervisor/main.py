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
from launcher.contract.history import SHUT_DOWN, VANISHED, Begun, Condition, Dialled, Dumped, Ended, Ordered, Verdict
from launcher.contract.orders import BEAT, CUT_SLACK, Order, Report
from launcher.host import system as systems
from launcher.host.runs import outputs
from launcher.host.runs.claims import claim_planned
from launcher.host.runs.journal import read_history
from launcher.host.runs.rundir import JobDir, RunDir, in_use_lock, take_lock
from launcher.host.runs.stacks import take_stacks
from launcher.host.supervisor.attempt import Attempt
from launcher.host.supervisor.hub.client import HubClient
from launcher.host.supervisor.recorder import Mirror, Recorder

if TYPE_CHECKING:
    from launcher.host.share.sharer import Sharer
    from launcher.host.supervisor.torchrun import SpawnServer

TICK = 0.25
ORDER_WAIT = 2.0  # after a rank's failure, for the hub's order to halt
FIRST_DIALS = 0.5  # seconds in which a failed dial only means that the hub is still starting


class Supervisor:
    def __init__(self, run: RunDir, secrets: dict[str, str], mirror: Mirror | None = None) -> None:
        self._run, self._plan = run, run.plan()
        self._env = {**secrets, "DDPCTL_HIDE": ",".join(secrets)} if secrets else {}
        self._secrets, self._outputs = secrets, outputs.folder_of(self._plan)
        self._env["DDPCTL_OUT"] = self._outputs
        self.claims = contextlib.ExitStack()  # closed once no rank is left
        self._recorder = Recorder(run, self._plan.run.policy.log_size, list(secrets.values()), mirror)
        self._woken = threading.Event()
        self._attempt: Attempt | None = None
        self._spawns: SpawnServer | None = None
        self._skipped = -1  # an attempt that was halted before it began here
        if self._plan.run.policy.host_wait is not None:  # after a reboot, no other host may know how far the run was
            self._skipped = read_history(run).attempt
        self.signalled = False
        self._failed_at: float | None = None
        self._dumped = 0
        self._condition = Condition(0.0)
        self._ordered: Ordered | None = None
        self._dialled: Dialled | None = None
        self._hub = self._health = None
        if self._plan.host.name == self._plan.run.hub_host:
            from launcher.host.supervisor.hub.server import Hub

            self._hub = Hub(self._plan.run)
        if self._plan.host.health_url:
            from launcher.host.supervisor.health import HealthWatch

            self._health = HealthWatch(self._plan.host.health_url, self._woken.set)
        self._bridge = None
        if self._plan.run.bridge:
            from launcher.host.supervisor.bridge.host import HostBridge

            self._bridge = HostBridge(run, self._plan)
        self._sharer = self._start_sharer() if self._plan.run.policy.shared else None
        dial = self._bridge.connect_to_hub if self._bridge else None
        self._client = HubClient(self._plan, self._recorder.clock, self._woken.set, dial)

    def run(self) -> Verdict:
        """Follow the hub's orders until the run has ended and none of its processes is left."""
        recorder = self._recorder
        signal.signal(signal.SIGTERM, self._on_signal)
        with contextlib.suppress(OSError):  # a folder that was never synced has no lock
            self._run.system.lock(os.open(in_use_lock(self._plan.host.workdir), os.O_RDONLY), shared=True)
        self.claims.enter_context(claim_planned(self._run.system, self._plan))
        outputs.create(self._outputs)
        identity = self._run.system.identify(os.getpid())
        assert identity
        recorder.record(Begun(recorder.clock.now(), identity))
        try:
            verdict = self._follow_orders()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            verdict = Verdict("failed", "lost", self._plan.host.name, f"its supervisor crashed: {error!r}")
        self._client.close()
        if self._attempt:
            self._attempt.halt(verdict.state)
            while self._attempt.phase != "gone":
                self._pause()
                self._attempt.poll()
            self._warn_if_ranks_worked_alone(self._attempt, verdict)
        if self._sharer:
            self._sharer.close()
        self.claims.close()
        recorder.account()
        survivors = tuple(self._attempt.survivors) if self._attempt else ()
        if self._hub:
            self._hub.join()
        ended = Ended(recorder.clock.now(), verdict, survivors)
        self._run_on_exit(verdict)
        outputs.remove_if_empty(self._outputs)
        recorder.record(ended)
        recorder.release_reserve()
        return verdict

    def _start_sharer(self) -> Sharer:
        from launcher.host.share.sharer import Sharer

        recorder, dial = self._recorder, self._bridge.connect_to_sharer if self._bridge else None
        sharer = Sharer(self._plan, self._run.system, recorder.clock.now, recorder.say, self._woken.set, dial)
        if self._bridge:
            self._bridge.services["share"] = sharer.report.where.port
        return sharer

    def _warn_if_ranks_worked_alone(self, attempt: Attempt, verdict: Verdict) -> None:
        ranks = self._plan.run.ranks()
        has_rank_0, count = 0 in ranks.get(self._plan.host.name, ()), sum(map(len, ranks.values()))
        if verdict.state == "succeeded" and has_rank_0 and count > 1 and attempt.groups.is_unused:
            self._recorder.say(
                f"warning: rank 0 imported torch but never called init_process_group, so each of the {count} ranks"
                " may have worked alone"
            )

    def _run_on_exit(self, verdict: Verdict) -> None:
        policy = self._plan.run.policy
        may_come_back = self.signalled and policy.host_wait is not None
        if policy.on_exit and not may_come_back:
            from launcher.host.supervisor.on_exit import run_on_exit

            run_on_exit(self._plan, verdict, self._recorder, self._secrets)

    def _follow_orders(self) -> Verdict:
        while True:
            order = self._client.order or Order()
            self._record_contact()
            if order.verdict:
                return order.verdict
            if self._run.stop_requested():
                return self._stop(order)
            if self.signalled:
                return Verdict("failed", "lost", self._plan.host.name, SHUT_DOWN, self._recorder.clock.now() - BEAT)
            if self._client.hub_gone or self._client.silence > self._silence_limit():
                if not self._may_await_hub():
                    return (self._client.order or order).verdict or self._hub_lost()
                if self._attempt:
                    self._attempt.halt("restart")
            self._obey(order)
            self._client.tell(self._with_share(self._report(), order))
            self._record_condition(order)
            self._pause()

    def _obey(self, order: Order) -> None:
        attempt = self._attempt
        if order.action == "run" and (attempt is None or attempt.number < order.attempt):
            self._dumped = order.dump  # a new hub counts from 0, and a new supervisor owes no earlier dump
            self._start(order.attempt)
        elif order.action == "halt" and (attempt is None or attempt.number < order.attempt):
            self._skipped = order.attempt
        elif attempt:
            if self._spawns:
                self._spawns.hosts_left = order.hosts
            if order.dump > self._dumped:
                self._dump(attempt, order.dump)
            if attempt.failure():
                self._failed_at = self._failed_at or time.monotonic()
            if order.action == "halt":
                attempt.halt("restart" if order.restart else "failed")
            elif self._failed_at and time.monotonic() - self._failed_at > ORDER_WAIT:
                attempt.halt("failed")
            attempt.poll()

    def _start(self, number: int) -> None:
        self._failed_at = None
        if any(process.role == "worker" for process in self._plan.host.processes):
            from launcher.host.supervisor.torchrun import SpawnServer

            spawns = self._spawns = SpawnServer(self._plan)
            self._attempt = Attempt(self._plan, number, self._recorder, {**self._env, **spawns.env}, self._woken.set)
            spawns.open(self._attempt)
        elif self._bridge:
            env = {**self._env, **self._bridge.begin(number)}
            self._attempt = Attempt(self._plan, number, self._recorder, env, self._woken.set)
            self._attempt.master_port = self._bridge.gate.local_port  # where its ranks reach the store
        else:
            self._attempt = Attempt(self._plan, number, self._recorder, self._env, self._woken.set)

    def _stop(self, order: Order) -> Verdict:
        self._client.tell(self._report()._replace(stop=True))
        # The hub knows whether a failure came first. It must also hear of the stop before any rank dies of it.
        deadline = time.monotonic() + 1
        while not order.verdict and self._client.order and time.monotonic() < deadline:
            self._pause()
            order = self._client.order
        self._record_contact()
        return order.verdict or Verdict("stopped")

    def _silence_limit(self) -> float:
        policy = self._plan.run.policy
        if self._client.order is None and policy.join_timeout is not None:
            return policy.join_timeout
        return policy.peer_timeout + CUT_SLACK

    def _may_await_hub(self) -> bool:
        """Whether the job can start again when the lost hub is back or replaced, and there is still time for that."""
        policy = self._plan.run.policy
        if policy.host_wait is None or self._client.order is None:
            return False
        latest = max(self._skipped, self._attempt.number if self._attempt else -1)
        return latest < policy.max_restarts and self._client.silence < self._silence_limit() + policy.host_wait

    def _hub_lost(self) -> Verdict:
        timeout = wording.duration(self._plan.run.policy.peer_timeout)
        detail = f"{self._plan.host.name} could not reach it for more than {timeout}"
        if self._dialled and self._dialled.error:
            detail += f" ({self._dialled.error})"
        if self._client.hub_gone:
            detail = VANISHED
        since = self._recorder.clock.now() - self._client.silence
        return Verdict("failed", "lost", self._plan.run.hub_host, detail, since)

    def _dump(self, attempt: Attempt, number: int) -> None:
        stacks = take_stacks(self._run, [child.source for child in attempt.ranks()])
        self._recorder.record(Dumped(self._recorder.clock.now(), stacks))
        silence = wording.duration(self._plan.run.policy.hang_after)
        for source, stack in stacks.items():
            self._recorder.say(f"no rank has written anything for {silence}; rank {source} stands at:\n{stack}")
        self._dumped = number

    def _report(self) -> Report:
        attempt = self._attempt
        if attempt is None or attempt.number < self._skipped:
            return Report(self._skipped, "gone" if self._skipped >= 0 else "idle")
        ranks, phase = attempt.ranks(), attempt.phase
        attempt.groups.read()  # after the phase, so that a job that is done has told all
        return Report(
            attempt=attempt.number,
            phase=phase,
            failure=attempt.failure(),
            quiet=time.monotonic() - max(child.last_output for child in ranks) if ranks else None,
            api_healthy=bool(self._health and self._health.healthy and ranks),
            reached=attempt.reached(),
            waiting=tuple(int(child.source) for child in ranks if self._plan.run.forms_group and not child.reached),
            dumped=self._dumped,
            survivors=bool(attempt.survivors),
            arriving=bool(self._spawns and not self._spawns.used),
            formed=attempt.groups.formed,
            calls=attempt.groups.calls,
            left=attempt.left(),
        )

    def _with_share(self, report: Report, order: Order) -> Report:
        """Pass the hub's order on to the sharer, and add what that has to say."""
        if self._sharer is None:
            return report
        is_running = order.action == "run" and report.has_attempt and report.phase != "halting" and not report.failure
        self._sharer.follow(order.share, is_running=is_running)
        return report._replace(share=self._sharer.report)

    def _record_contact(self) -> None:
        """Journal each change in the connection to the hub, and each new order."""
        recorder, client = self._recorder, self._client
        dialled, order = client.dialled, client.order
        if dialled != self._dialled and (dialled.outcome == "ok" or client.silence > FIRST_DIALS):
            self._dialled = dialled
            recorder.record(dialled._replace(time=recorder.clock.now()))
        if order and (ordered := Ordered(0.0, order.action, order.attempt, _detail(order))) != self._ordered:
            self._ordered = ordered
            recorder.record(ordered._replace(time=recorder.clock.now()))

    def _record_condition(self, order: Order) -> None:
        healthy = bool(self._health and self._health.healthy and self._attempt and self._attempt.phase == "running")
        forming = bool(self._attempt and self._attempt.groups.forming and not self._plan.run.has_api)
        condition = Condition(0.0, healthy, order.hung, order.notes if self._hub else (), forming)
        if condition != self._condition:
            for note in condition.notes:
                if note not in self._condition.notes:
                    self._recorder.say(note)
            self._condition = condition
            self._recorder.record(condition._replace(time=self._recorder.clock.now()))

    def _pause(self) -> None:
        self._woken.wait(TICK)
        self._woken.clear()

    def _on_signal(self, *_: object) -> None:
        self.signalled = True


def _detail(order: Order) -> str:
    if order.verdict:
        return " ".join(filter(None, (order.verdict.state, order.verdict.reason, order.verdict.host)))
    if order.restart:
        return "to restart"
    return f"stack dump {order.dump}" if order.hung else ""


def _supervise_queued(run: RunDir, secrets: dict[str, str]) -> None:
    from launcher.host.supervisor.queue.waiter import Waiter

    with contextlib.closing(Waiter(run, secrets)) as waiter:
        if held := waiter.wait():
            run.system.become_supervisor()
            supervisor = Supervisor(run, secrets)
            supervisor.claims.enter_context(held)
            supervisor.run()


def main() -> None:
    system = systems.current()
    run = RunDir(system, sys.argv[1])
    secrets = json.loads(system.receive_message())
    if take_lock(system, run.lock, 5) is None:
        sys.exit("another supervisor holds this run")
    latest = JobDir(system, os.path.dirname(os.path.dirname(run.path))).find(None)
    if latest and latest.name != run.name:
        sys.exit("a later run has begun")
    if run.plan().run.queue:
        _supervise_queued(run, secrets)
    else:
        system.become_supervisor()
        Supervisor(run, secrets).run()
    os._exit(0)  # threads may be blocked on pipes that a survivor holds

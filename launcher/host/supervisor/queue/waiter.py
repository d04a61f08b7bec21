"""A supervisor's life in the queue: until its run is placed, or until its sweep is over."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import time

from launcher.contract import wording
from launcher.contract.history import Begun, Ended, Queued, Verdict
from launcher.contract.queue import GpuClaim, busy_units, noun
from launcher.contract.status import TrialStatus
from launcher.host.runs import borrowing, outputs
from launcher.host.runs.claims import Claims
from launcher.host.runs.rundir import RunDir, in_use_lock
from launcher.host.supervisor.queue.applicant import Applicant, Grant
from launcher.host.supervisor.queue.links import PlacerClient, PlacerServer
from launcher.host.supervisor.queue.machine import ThisMachine
from launcher.host.supervisor.queue.messages import Booking, Call, Offer
from launcher.host.supervisor.queue.placing import place
from launcher.host.supervisor.queue.trials import Trials
from launcher.host.supervisor.recorder import Recorder

# The first in the queue looks most often, and each one behind it a little less often.
FIRST_PAUSE, PAUSE_PER_TICKET, LONGEST_PAUSE = 0.05, 0.1, 3.0


class Waiter:
    def __init__(self, run: RunDir, secrets: dict[str, str]) -> None:
        self._run, self._plan, self._secrets = run, run.plan(), secrets
        plan = self._plan
        assert plan.run.queue and plan.host.units
        self._request, self._units = plan.run.queue, plan.host.units
        self._cleanup = contextlib.ExitStack()
        if self._request.sweep:  # first, so that the trials' supervisors inherit code and no lock
            importlib.import_module("launcher.host.supervisor.hub.server")
            self._cleanup.enter_context(run.system.prepare_to_detach())
        self._recorder = Recorder(run, plan.run.policy.log_size, list(secrets.values()))
        self._claims, self._machine = (
            Claims(run.system, self._units.folder),
            ThisMachine(run.system, self._units.are_gpus),
        )
        self._trials = Trials(run, plan, secrets)
        is_first = plan.host.name == plan.run.hub_host
        self._link = PlacerServer(plan.run) if is_first else PlacerClient(plan.run, plan.host.name)
        ticket, gpus, waits = self._request.ticket, self._request.gpus, self._request.wait
        wish = GpuClaim(plan.run.job, plan.run.run, self._units.numbers, ticket=ticket, gpus=gpus, waits=waits)
        self._applicant = Applicant(plan.host.name, wish, self._claims, self._machine)
        self._held = contextlib.ExitStack()  # until no rank is left
        self._loan: borrowing.Loan | None = None
        self._signalled = False
        self._said = ""

    def wait(self) -> contextlib.ExitStack | None:
        """Returns what the run holds, once its plan is an ordinary one. None means that it is over here."""
        run, recorder = self._run, self._recorder
        signal.signal(signal.SIGTERM, self._on_signal)
        run.system.stay_awake()
        with contextlib.suppress(OSError):  # a folder that was never synced has no lock
            run.system.lock(os.open(in_use_lock(self._plan.host.workdir), os.O_RDONLY), shared=True)
        identity = run.system.identify(os.getpid())
        assert identity
        recorder.record(Begun(recorder.clock.now(), identity))
        try:
            outcome = self._follow_calls()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            outcome = Verdict("failed", "lost", self._plan.host.name, f"its supervisor crashed: {error!r}")
        self._applicant.leave()
        self._link.close()
        if isinstance(outcome, Grant):
            return self._held
        self._end(outcome)
        return None

    def close(self) -> None:
        self._cleanup.close()

    def _follow_calls(self) -> Grant | Verdict | None:
        call = Call()
        while not self._signalled:
            offer = self._applicant.offer()
            if not self._trials.any_live() and call.closed:
                offer = offer._replace(ends=tuple(self._trials.ends))
            if self._run.stop_requested():
                self._link.exchange(offer._replace(stop=True), 0)
                return Verdict("stopped")
            self._note(call, offer)
            call = self._link.exchange(offer, self._pause(call))
            grant = self._applicant.obey(call)
            if call.verdict:
                return call.verdict
            if grant and self._request.sweep:
                self._borrow()
                self._trials.start(grant)
            elif call.booking and call.booking.firm and not self._request.sweep:
                self._place(call.booking, grant)
                return grant
        return Verdict("failed", "lost", self._plan.host.name, "its supervisor got SIGTERM, as at a shutdown")

    def _pause(self, call: Call) -> float:
        longest = min(LONGEST_PAUSE, self._plan.run.policy.peer_timeout / 8)
        return min(FIRST_PAUSE + PAUSE_PER_TICKET * (1 if call.closed else self._applicant.ahead), longest)

    def _place(self, booking: Booking, grant: Grant | None) -> None:
        if grant:
            self._held.callback(grant.hold.close)
            self._borrow()
        self._run.write_plan(place(self._plan, booking, grant.units if grant else (), self._run.path))

    def _borrow(self) -> None:
        if self._loan:
            self._loan.renew()
        elif self._plan.host.origin:
            self._loan = borrowing.Loan(self._run.system, self._plan)
            self._held.callback(self._loan.give_back)

    def _note(self, call: Call, offer: Offer) -> None:
        """Journals what the run waits for on this host, whenever that changes."""
        if not call.queued or not self._request.wait:
            return
        if call.closed:
            text = ""
        elif ahead := self._applicant.ahead:
            text = f"{wording.counted(ahead, 'run')} ahead in the queue"
        else:
            busy = busy_units(self._units, self._claims.listed().values(), self._machine.processes)
            text = "; ".join([f"{wording.counted(offer.free, noun(self._units.are_gpus))} free", *busy])
        if text != self._said:
            self._said = text
            self._recorder.record(Queued(self._recorder.clock.now(), text))

    def _end(self, verdict: Verdict | None) -> None:
        """Without a verdict, the run was placed on other hosts. Trials go on unless the sweep was stopped."""
        recorder = self._recorder
        while self._trials.any_live() and not self._signalled:
            if self._run.stop_requested() or (verdict and verdict.state == "stopped"):
                self._run.request_stop()
            time.sleep(FIRST_PAUSE)
        self._held.close()
        now = recorder.clock.now()
        outputs.remove_if_empty(outputs.folder_of(self._plan))
        if verdict and self._plan.run.policy.on_exit:
            from launcher.host.supervisor.on_exit import run_on_exit

            run_on_exit(self._plan, verdict, recorder, self._secrets, self._trial_statuses(verdict))
        self.close()
        recorder.record(Ended(now, verdict or Verdict("succeeded", detail="it was placed on other hosts")))
        recorder.release_reserve()

    def _trial_statuses(self, verdict: Verdict) -> tuple[TrialStatus, ...]:
        placer = self._link.placer if isinstance(self._link, PlacerServer) else None
        hosts = placer.hosts_of if placer else {end.trial: self._plan.host.name for end in self._trials.ends}
        ends = {end.trial: end for end in (*(placer.ends() if placer else ()), *self._trials.ends)}
        return tuple(
            TrialStatus(
                trial,
                self._request.values(trial),
                ends[trial].state if trial in ends else "stopped" if verdict.state == "stopped" else "lost",
                hosts.get(trial),
                ends[trial].exit_code if trial in ends else None,
            )
            for trial in range(self._request.trials if self._request.sweep else 0)
        )

    def _on_signal(self, *_: object) -> None:
        self._signalled = True

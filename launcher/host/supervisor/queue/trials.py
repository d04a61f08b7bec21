"""The trials of a sweep on one host. Each is an ordinary run, with a supervisor and a folder of its own."""

from __future__ import annotations

import json
import os
import time

from launcher.contract.plan import Plan
from launcher.host.runs.journal import Reserve, read_history
from launcher.host.runs.rundir import RunDir
from launcher.host.supervisor.queue.applicant import Grant
from launcher.host.supervisor.queue.messages import TrialEnd
from launcher.host.supervisor.queue.placing import place

BEGIN_WAIT = 30.0
LIBRARY = os.path.abspath(os.path.join(__file__, *[os.pardir] * 5))


class Trials:
    def __init__(self, sweep: RunDir, plan: Plan, secrets: dict[str, str]) -> None:
        self._sweep, self._plan, self._secrets = sweep, plan, secrets
        self._live: dict[int, RunDir] = {}
        self.ends: list[TrialEnd] = []

    def start(self, grant: Grant) -> None:
        """Starts the trial's supervisor, and keeps the units until that has claimed them itself."""
        run = self._live[grant.booking.trial] = self._sweep.trial(grant.booking.trial)
        errors = run.file("supervisor.log")
        try:
            plan = place(self._plan, grant.booking, grant.units, run.path)
            run.create(plan)
            Reserve(run).set_aside(len(plan.host.processes))
            message = json.dumps(self._secrets).encode()
            run.system.detach(LIBRARY, "launcher.host.supervisor.main", run.path, message, errors)
            deadline = time.monotonic() + BEGIN_WAIT
            while not _has_text(run.journal) and not _has_text(errors) and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            grant.hold.close()

    def any_live(self) -> bool:
        """Checks the trials, and notes how those that are over have ended."""
        for number, run in list(self._live.items()):
            if not run.alive():
                ended = read_history(run).ended
                state = ended.verdict.state if ended else "failed"
                failure = ended.verdict.failure if ended else None
                self.ends.append(
                    TrialEnd(number, state, failure.code if failure else 0 if state == "succeeded" else None)
                )
                del self._live[number]
        return bool(self._live)


def _has_text(path: str) -> bool:
    return os.path.exists(path) and os.path.getsize(path) > 0

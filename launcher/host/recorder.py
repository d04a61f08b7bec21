"""Everything that a supervisor writes down, stamped with the hub's clock."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence

from launcher.host.journal import Journal
from launcher.host.lines import hide_secrets, secret_forms
from launcher.host.logfiles import LogWriter
from launcher.host.rundir import RunDir

OWN_LOG = "ddpctl"


class Clock:
    """Unix time that never jumps. It starts as this host's, and then follows the hub's."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._samples: deque[float] = deque(maxlen=30)

    def now(self) -> float:
        return time.monotonic() + self._offset

    def follow(self, hub_time: float) -> None:
        # Delay only ever makes a reading seem early, so the latest-seeming one is the best.
        self._samples.append(hub_time - time.monotonic())
        self._offset = max(self._samples)


class Recorder:
    def __init__(self, run: RunDir, log_size: int, secrets: Sequence[str]) -> None:
        self.run = run
        self.secrets = secret_forms(secrets)
        self.clock = Clock()
        self.journal = Journal(run)
        self._log_size = log_size
        self._logs: dict[str, LogWriter] = {}

    def log(self, source: str) -> LogWriter:
        if source not in self._logs:
            self._logs[source] = LogWriter(self.run.logs, source, self._log_size, self.journal.reserve)
        return self._logs[source]

    def say(self, text: str) -> None:
        self.log(OWN_LOG).write(text.rstrip("\n").encode("utf-8", "replace") + b"\n", self.clock.now())

    def account(self) -> None:
        for log in list(self._logs.values()):
            log.account(self.clock.now())

    def hide_in(self, path: str) -> None:
        if self.secrets:
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                hidden = hide_secrets(file.read(), self.secrets)
                file.seek(0)
                file.write(hidden)
                file.truncate()

    def hide(self, text: str) -> str:
        return hide_secrets(text.encode("utf-8", "replace"), self.secrets).decode("utf-8", "replace")

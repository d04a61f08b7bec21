"""Everything that a supervisor writes down, stamped with the hub's clock."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol

from launcher.contract.history import Entry
from launcher.contract.queue import trial_source
from launcher.host.runs.journal import Journal
from launcher.host.runs.lines import REDRAWN, hide_secrets, secret_forms
from launcher.host.runs.logfiles import LogWriter
from launcher.host.runs.rundir import RunDir

OWN_LOG = "ddpctl"


class Clock:
    """Unix time that never jumps. It starts as this host's, and then follows the hub's."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()
        self._samples: deque[float] = deque(maxlen=30)

    def now(self) -> float:
        return time.monotonic() + self._offset

    def follow(self, hub_time: float) -> None:
        # A delayed message gives too small an offset, so the largest is the most exact.
        self._samples.append(hub_time - time.monotonic())
        self._offset = max(self._samples)


class Mirror(Protocol):
    """A second place for all that goes into the run directory. It is called from any thread."""

    def lines(self, source: str, lines: bytes) -> None: ...

    def entry(self, entry: Entry) -> None: ...


class Recorder:
    def __init__(self, run: RunDir, log_size: int, secrets: Sequence[str], mirror: Mirror | None = None) -> None:
        self.run = run
        self.secrets = secret_forms(secrets)
        self.clock = Clock()
        self._journal = Journal(run)
        self._mirror = mirror
        self._log_size = log_size
        self._logs: dict[str, LogWriter] = {}

    def record(self, entry: Entry) -> None:
        self._journal.write(entry)
        if self._mirror:
            self._mirror.entry(entry)

    def open_log(self, source: str) -> LogWriter:
        if source not in self._logs:
            name = trial_source(int(self.run.name), source) if self.run.is_trial else source
            self._logs[source] = LogWriter(self.run.logs, name, self._log_size, self._journal.reserve)
        return self._logs[source]

    def write(self, source: str, lines: bytes, time: float) -> None:
        """Log whole lines, in which the secrets are already hidden."""
        self.open_log(source).write(lines, time)
        if self._mirror:
            self._mirror.lines(source, lines.replace(REDRAWN, b"\n"))

    def say(self, text: str) -> None:
        self.write(OWN_LOG, self.hide(text).rstrip("\n").encode() + b"\n", self.clock.now())

    def release_reserve(self) -> None:
        self._journal.reserve.release()

    def account(self) -> None:
        """Record how many lines each log has had to drop."""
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

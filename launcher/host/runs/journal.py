"""A run's append-only record of events, which must get written even on a full disk."""

from __future__ import annotations

import contextlib
import json
import os
import threading

from launcher.contract.history import ENTRIES, Entry, History, fold
from launcher.contract.records import from_data, to_data
from launcher.host.runs.rundir import BINARY, RunDir

APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | BINARY
_BLOCK = 4096


class Reserve:
    """Disk space set aside at launch, and given up a little at a time so that a runaway writer cannot take it all."""

    def __init__(self, run: RunDir) -> None:
        self._path = run.file("reserve")
        self._lock = threading.Lock()

    def set_aside(self, processes: int) -> None:
        with open(self._path, "wb") as file:
            file.write(os.urandom(_BLOCK) * (32 + 16 * processes))

    def append(self, descriptor: int, data: bytes) -> bool:
        with self._lock:
            while data:
                try:
                    data = data[os.write(descriptor, data) :]
                except OSError:
                    if not self._give_up(len(data) + _BLOCK):
                        return False
            return True

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._path)

    def _give_up(self, size: int) -> bool:
        try:
            left = os.path.getsize(self._path)
            os.truncate(self._path, max(0, left - size))
        except OSError:
            return False
        return left > 0


class Journal:
    def __init__(self, run: RunDir) -> None:
        self.reserve = Reserve(run)
        self._descriptor = os.open(run.journal, APPEND, 0o600)
        self._torn = os.fstat(self._descriptor).st_size > 0

    def write(self, entry: Entry) -> None:
        line = json.dumps({"event": type(entry).__name__.lower(), **to_data(entry)}).encode() + b"\n"
        self._torn = not self.reserve.append(self._descriptor, b"\n" + line if self._torn else line)

    def close(self) -> None:
        os.close(self._descriptor)


def under_way(run: RunDir) -> bool:
    """Whether the run is live. Its lock alone does not say, since a supervisor exits a moment after the end."""
    return any(each.alive() and not read_history(each).ended for each in (run, *run.trials()))


def read_history(run: RunDir) -> History:
    try:
        with open(run.journal, "rb") as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        lines = []
    entries = []
    for line in lines:
        # A line may be torn by a power cut or still being written, or be of a kind that a later release added.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            data = json.loads(line)
            entries.append(from_data(ENTRIES[data["event"]], data))
    return fold(entries)

"""The process table, read from /proc. Empty on a system that has none."""

import contextlib
import os
import signal
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    started: int  # with the pid, this tells a process from a later one of the same number
    command: str

    @property
    def alive(self):
        now = find(self.pid)
        return now is not None and now.started == self.started

    def has_variable(self, assignment):
        try:
            return assignment.encode() in Path(f"/proc/{self.pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False

    def kill(self):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def pids():
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} if os.path.isdir("/proc") else set()


def find(pid):
    """The process, or None if it has ended (as a zombie has)."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        command = Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace")
    except OSError:
        return None
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return Process(pid, int(fields[1]), int(fields[19]), command.strip())


def every():
    return [process for pid in pids() if (process := find(pid))]

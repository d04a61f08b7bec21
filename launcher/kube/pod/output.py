"""A pod has one log. Each line in it starts with its source, `[3] `, or after two restarts `[3/2] `."""

from __future__ import annotations

import fcntl
import os


def write(scratch: str, source: str, attempt: int, lines: bytes) -> None:
    """Whole lines, from any thread of any process in the pod."""
    if not lines:
        return
    tag = (f"[{source}/{attempt}] " if attempt else f"[{source}] ").encode()
    data = memoryview(tag + lines[:-1].replace(b"\n", b"\n" + tag) + b"\n")
    # A pipe keeps a write in one piece only up to 4 kB.
    with open(os.path.join(scratch, "log.lock"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while data:
            data = data[os.write(1, data) :]


def note(scratch: str, attempt: int, text: str) -> None:
    write(scratch, "ddpctl", attempt, text.encode("utf-8", "replace") + b"\n")

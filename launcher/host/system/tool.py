"""Asking a system tool that may be missing, broken or stuck."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress

CREATE_NO_WINDOW = 0x08000000


def output_of(argv: Sequence[str], timeout: float = 10.0) -> str:
    """Runs a tool and returns its stdout, whatever its exit code; "" if it cannot start or does not end in time."""
    try:
        tool = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "LC_ALL": "C", "TZ": "UTC0"},  # the same text for every caller
            creationflags=CREATE_NO_WINDOW if os.name == "nt" else 0,
        )
    except OSError:
        return ""
    try:
        return tool.communicate(timeout=timeout)[0].decode("utf-8", "replace")
    except subprocess.TimeoutExpired:
        # Not `subprocess.run`, which would wait for ever on a process that is stuck in a driver.
        with suppress(OSError, subprocess.TimeoutExpired):
            tool.kill()
            tool.communicate(timeout=0.5)
        return ""

"""Ends the processes with a tag if the agent that started them goes away, even by SIGKILL, before it says a word."""

from __future__ import annotations

import os
import sys

from launcher.host import system as systems
from launcher.host.runs.cleanup import STALE_GRACE, end_all


def main() -> None:
    if not os.read(0, 1):
        system = systems.current()
        end_all(system, lambda: system.tagged(sys.argv[1]), STALE_GRACE)

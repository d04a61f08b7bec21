"""Leaving the machine and the link to the job, by resting between a copy's blocks while ranks run."""

from __future__ import annotations

import os
import threading
import time
from typing import Callable

from launcher.host.system.activity import CpuMeter

# Ranks wait for each other at every step, so time that is taken from one core of a busy host is taken from the job.
BUSY_SHARE = 0.03  # of one core, for all of the host's copies
SPARE = 0.25  # of the machine. With less than this idle, or less than one core, the host is busy
MEASURE_EVERY = 2.0
LONGEST_REST = 0.5


def cpu_time() -> float:
    """This thread's, or the whole process's on the Python 3.9 builds for macOS that cannot tell."""
    return getattr(time, "thread_time", time.process_time)()


class Pace:
    """One for each host, used by all of the threads that copy."""

    def __init__(self, is_running: Callable[[], bool]) -> None:
        self._is_running, self._meter, self._resting = is_running, CpuMeter(), threading.Lock()
        self._is_busy, self._measured = False, -MEASURE_EVERY

    def begin(self, *, spares_link: bool = False) -> Callable[[], None]:
        """Returns what this thread calls after each block. To spare the link, it rests for as long as it works."""
        wall, cpu = time.monotonic(), cpu_time()

        def rest() -> None:
            nonlocal wall, cpu
            worked, computed = time.monotonic() - wall, cpu_time() - cpu
            with self._resting:  # one at a time, so that the rests add up as the work did
                if self._is_running() and self._host_is_busy():
                    time.sleep(min(LONGEST_REST, computed / BUSY_SHARE))
            if spares_link and self._is_running():
                time.sleep(min(LONGEST_REST, max(0.0, wall + 2 * worked - time.monotonic())))
            wall, cpu = time.monotonic(), cpu_time()

        return rest

    def _host_is_busy(self) -> bool:
        if time.monotonic() >= self._measured + MEASURE_EVERY:
            idle = 1 - self._meter.percent() / 100
            self._is_busy, self._measured = idle < max(SPARE, 1 / (os.cpu_count() or 1)), time.monotonic()
        return self._is_busy

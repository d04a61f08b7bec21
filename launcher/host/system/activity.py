"""How busy the whole machine is, and whose a process is, whichever user runs it."""

from __future__ import annotations

import os
import sys
import time

from launcher.host.system.tool import output_of

MAX_COMMAND = 4096


class CpuMeter:
    """Measures the share of all cores that was in use since the last reading. The first reading takes a moment."""

    def __init__(self) -> None:
        self._last: tuple[int, int] | None = None

    def percent(self) -> float:
        if sys.platform == "darwin":
            shares = output_of(["/bin/ps", "-A", "-o", "%cpu="]).split()
            return round(min(100.0, sum(map(float, shares)) / (os.cpu_count() or 1)), 1)
        if self._last is None:
            self._last = _idle_and_total()
            time.sleep(0.1)
        before, self._last = self._last, _idle_and_total()
        idle, total = self._last[0] - before[0], self._last[1] - before[1]
        return round(max(0.0, 100 * (1 - idle / total)), 1) if total > 0 else 0.0


def _idle_and_total() -> tuple[int, int]:
    if sys.platform == "win32":
        import ctypes

        idle, kernel, user = (ctypes.c_uint64() for _ in range(3))
        ctypes.WinDLL("kernel32").GetSystemTimes(ctypes.byref(idle), ctypes.byref(kernel), ctypes.byref(user))
        return idle.value, kernel.value + user.value  # the kernel's time includes the idle time
    with open("/proc/stat", "rb") as file:
        ticks = [int(word) for word in file.readline().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)


def user_and_command(pid: int) -> tuple[str | None, str | None]:
    """Describes a process that uses an NVIDIA GPU. In a container its pid may be the machine's, and lead nowhere."""
    if sys.platform == "win32":
        import csv

        rows = csv.reader(output_of(["tasklist", "/v", "/nh", "/fo", "csv", "/fi", f"pid eq {pid}"]).splitlines())
        return next(((row[6], row[0]) for row in rows if len(row) > 6), (None, None))
    from launcher.host.system.posix import user_name

    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read(MAX_COMMAND).replace(b"\0", b" ").decode("utf-8", "replace").strip()
        return user_name(os.stat(f"/proc/{pid}").st_uid), command or None
    except OSError:
        return None, None

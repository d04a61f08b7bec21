"""Reading Linux's /proc and control groups. A process may end between any two reads."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from launcher.contract.facts import Memory

KERNEL_THREAD = 0x200000
ESTABLISHED, LISTENING = b"01", b"0A"
# The limit, the use, and the prefix of the counters that include sub-groups, in versions 2 and 1.
CGROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


class Stat(NamedTuple):
    pid: int
    state: bytes
    parent: int
    session: int
    kernel: bool
    cpu_ticks: int
    threads: int
    start_ticks: int
    resident_pages: int

    @property
    def ended(self) -> bool:
        """Is true once every thread has ended. A zombie's other threads may still hold its ports and GPU memory."""
        return self.state in (b"Z", b"X") and self.threads <= 1


class Socket(NamedTuple):
    uid: int
    link: str  # what /proc/PID/fd shows for it


def read(path: str) -> bytes:
    """Reads a file, or nothing if it is gone or not ours. `open` would double the cost of reading all processes."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return b"".join(iter(lambda: os.read(descriptor, 65536), b""))
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def stat(pid: int) -> Stat | None:
    # The name before these fields may itself hold spaces and brackets.
    f = read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 22)
    if len(f) < 22:
        return None
    kernel = bool(int(f[6]) & KERNEL_THREAD)
    return Stat(pid, f[0], int(f[1]), int(f[3]), kernel, int(f[11]) + int(f[12]), int(f[17]), int(f[19]), int(f[21]))


def processes() -> list[Stat]:
    found = (stat(int(name)) for name in os.listdir("/proc") if name.isdigit())
    return [entry for entry in found if entry and not entry.kernel]


def sockets(state: bytes, port: int) -> list[Socket]:
    """Lists the TCP listeners on `port`, or connections to it."""
    column, ending = 1 if state == LISTENING else 2, b":%04X" % port
    lines = (read("/proc/net/tcp") + read("/proc/net/tcp6")).splitlines()
    rows = (line.split() for line in lines if ending in line)
    return [Socket(int(r[7]), f"socket:[{int(r[9])}]") for r in rows if r[3] == state and r[column].endswith(ending)]


def open_files(pid: int) -> Iterator[str]:
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return
    for name in names:
        try:
            yield os.readlink(f"/proc/{pid}/fd/{name}")
        except OSError:
            continue


def memory(root: str = "") -> Memory:
    kilobytes = _counters(f"{root}/proc/meminfo")
    total = kilobytes["MemTotal:"] * 1024
    available = kilobytes.get("MemAvailable:", kilobytes["MemFree:"]) * 1024
    for folder in _control_groups(root):
        for limit_file, use_file, prefix in CGROUP_FILES:
            limit = read(f"{folder}/{limit_file}").strip()
            if limit.isdigit():
                counters = _counters(f"{folder}/memory.stat")
                cache = counters.get(f"{prefix}inactive_file", 0) + counters.get(f"{prefix}active_file", 0)
                used = max(0, int(read(f"{folder}/{use_file}") or 0) - cache)
                total, available = min(total, int(limit)), min(available, max(0, int(limit) - used))
    return Memory(total, available)


def _control_groups(root: str) -> Iterator[str]:
    """Yields our control group and all above it: any may hold the limit, and a container sees its own as the top."""
    for line in os.fsdecode(read(f"{root}/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            top = f"{root}/sys/fs/cgroup/memory" if controllers else f"{root}/sys/fs/cgroup"
            names = [name for name in path.split("/") if name]
            yield from ("/".join([top, *names[:depth]]) for depth in range(len(names) + 1))


def _counters(path: str) -> dict[str, int]:
    rows = (line.split() for line in read(path).decode().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}

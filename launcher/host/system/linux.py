"""Linux, with no tool but the kernel: slim containers have no `ip`, `ss`, `ps` or `lsof`."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from launcher.contract.facts import Interface, Memory, PortHolder, Process, Usage
from launcher.host.system import procfs
from launcher.host.system.lineage import with_descendants
from launcher.host.system.posix import Posix, tag_among, user_name

PR_SET_CHILD_SUBREAPER = 36


class Linux(Posix):
    family = "linux"
    cpu_sample = 0.05

    def __init__(self) -> None:
        super().__init__()
        self._boot = procfs.read("/proc/sys/kernel/random/boot_id").decode().strip()

    def machine_id(self) -> str:
        try:
            network = os.stat("/proc/self/ns/net").st_ino
        except OSError:  # a kernel without namespaces
            network = 0
        return f"{self._boot or os.uname().nodename}/{network}"

    def interfaces(self) -> list[Interface]:
        from launcher.host.system import netlink

        return netlink.interfaces()

    def memory(self) -> Memory:
        return procfs.memory()

    def port_holder(self, port: int) -> PortHolder | None:
        listeners = procfs.sockets(procfs.LISTENING, port)
        if not listeners:
            return None
        owners = {listener.link: listener.uid for listener in listeners}
        # Oldest first: a server, rather than the workers that inherited its socket.
        for entry in sorted(procfs.processes(), key=lambda entry: (entry.start_ticks, entry.pid)):
            for link in owners.keys() & procfs.open_files(entry.pid):
                command = procfs.read(f"/proc/{entry.pid}/cmdline").replace(b"\0", b" ").decode("utf-8", "replace")
                return PortHolder(self._process(entry), user_name(owners[link]), command.strip() or None)
        return PortHolder(None, user_name(listeners[0].uid), None)

    def connected_to(self, port: int, pids: Sequence[int]) -> set[int]:
        links = {found.link for found in procfs.sockets(procfs.ESTABLISHED, port)} if pids else set()
        return {pid for pid in pids if links and not links.isdisjoint(procfs.open_files(pid))}

    def become_supervisor(self) -> None:
        super().become_supervisor()
        # Some Pythons are built without ctypes. Their orphans are still found, by their tags.
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def reap_orphans(self, children: Sequence[int]) -> None:
        with suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                return
            for entry in self._children_elsewhere(procfs.processes()):
                if entry.ended and entry.pid not in children:
                    os.waitpid(entry.pid, os.WNOHANG)

    def identify(self, pid: int) -> Process | None:
        entry = procfs.stat(pid)
        return self._process(entry) if entry and not entry.ended else None

    def tagged(self, prefix: str, roots: Sequence[Process] = ()) -> dict[Process, str]:
        me = os.getpid()
        table = [entry for entry in procfs.processes() if not entry.ended and entry.pid != me]
        parents = {self._process(entry): entry.parent for entry in table}
        tags = {process: tag_among(procfs.read(f"/proc/{process.pid}/environ")) for process in parents}
        orphans = []
        for entry in self._children_elsewhere(table) if self._supervising else ():
            # A process that rewrote its title, or is on its way out, has no environment left to read.
            process = self._process(entry)
            tags[process] = tags[process] or self._spawned.get(entry.session, "")
            if not tags[process] or tags[process] not in self._spawned.values():
                orphans.append(process)
        matching = [process for process, tag in tags.items() if tag and tag.startswith(prefix)]
        return with_descendants([*matching, *roots, *orphans], parents, tags)

    def usage(self, pid: int) -> Usage | None:
        entry = procfs.stat(pid)
        if not entry or entry.ended:
            return None
        try:
            seconds = time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid gives; finer than /proc's ticks
        except OSError:
            seconds = entry.cpu_ticks / os.sysconf("SC_CLK_TCK")
        return Usage(seconds, entry.resident_pages * os.sysconf("SC_PAGE_SIZE"), entry.state in (b"T", b"t"))

    def _signal(self, process: Process, number: int) -> None:
        try:
            handle = os.pidfd_open(process.pid)
        except (AttributeError, OSError):  # gone, or a kernel, a sandbox or a Python without pidfds
            super()._signal(process, number)
            return
        try:
            if self.alive(process):
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle, number)
        finally:
            os.close(handle)

    def _process(self, entry: procfs.Stat) -> Process:
        return Process(entry.pid, f"{self._boot}/{entry.start_ticks}")

    @staticmethod
    def _children_elsewhere(table: list[procfs.Stat]) -> list[procfs.Stat]:
        """Children in other sessions: ranks and their orphans, but not our own tools, such as nvidia-smi."""
        me, session = os.getpid(), os.getsid(0)
        return [entry for entry in table if entry.parent == me and entry.session != session]

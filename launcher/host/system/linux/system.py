"""Linux, with no tool but the kernel: slim containers have no `ip`, `ss`, `ps` or `lsof`."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress

from launcher.contract.facts import Interface, Memory, PortHolder, Process, Usage
from launcher.host.system.lineage import with_descendants
from launcher.host.system.linux import amdgpu, procfs
from launcher.host.system.linux.forkserver import ForkServer
from launcher.host.system.posix import Posix, tag_among, user_name

PR_SET_CHILD_SUBREAPER = 36


class Linux(Posix):
    family = "linux"
    cpu_sample = 0.05

    def __init__(self) -> None:
        super().__init__()
        self._boot = procfs.read("/proc/sys/kernel/random/boot_id").decode().strip()
        self._fork_server: ForkServer | None = None

    def machine_id(self) -> str:
        try:
            network = os.stat("/proc/self/ns/net").st_ino
        except OSError:  # a kernel without namespaces
            network = 0
        return f"{self._boot or os.uname().nodename}/{network}"

    def files_being_written(self) -> set[str]:
        found = set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        link = f"/proc/{pid}/fd/{number}"
                        if os.lstat(link).st_mode & 0o200:  # a link's own mode is that of its descriptor
                            found.add(os.readlink(link))
        return found

    def interfaces(self) -> list[Interface]:
        from launcher.host.system.linux import netlink

        return netlink.interfaces()

    def memory(self) -> Memory:
        return procfs.memory()

    def amd_gpus(self) -> tuple[Memory, ...]:
        return amdgpu.memories()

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

    def prepare_to_detach(self) -> AbstractContextManager[object]:
        self._fork_server = ForkServer()
        return closing(self._fork_server)

    def detach(self, library: str, module: str, argument: str, message: bytes, log_path: str) -> None:
        if not (self._fork_server and self._fork_server.start(module, argument, message, log_path)):
            super().detach(library, module, argument, message, log_path)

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

    def identify_own(self, pid: int, tag: str) -> Process | None:
        if tag_among(procfs.read(f"/proc/{pid}/environ")) != tag:
            for process, its_tag in self.tagged(tag).items():
                pids = procfs.read(f"/proc/{process.pid}/status").partition(b"NSpid:")[2].partition(b"\n")[0].split()
                if its_tag == tag and pids[-1:] == [b"%d" % pid]:
                    return process
        return self.identify(pid)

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

    def private_memory(self, pid: int) -> int:
        # The pages of mapped files, such as a model's weights, count as available already.
        resident, shared = map(int, procfs.read(f"/proc/{pid}/statm").split()[1:3] or (b"0", b"0"))
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")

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
        """Lists our children in other sessions: ranks and their orphans, but not our own tools, such as nvidia-smi."""
        me, session = os.getpid(), os.getsid(0)
        return [entry for entry in table if entry.parent == me and entry.session != session]

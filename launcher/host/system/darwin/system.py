"""macOS, through the tools that every Mac has. They are named in full, since Homebrew may put GNU's first on PATH."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Callable

from launcher.contract.facts import Interface, Memory, PortHolder, Process, Usage
from launcher.host.system.darwin import formats, metal
from launcher.host.system.lineage import with_descendants
from launcher.host.system.posix import Posix, tag_among, user_name
from launcher.host.system.tool import output_of

CAFFEINATE = "/usr/bin/caffeinate"
CTL_KERN, KERN_PROCARGS2 = 1, 49
MAX_NAME_LETTERS = 255


def arguments_of(pid: int) -> bytes:
    """Reads a process's arguments and variables, which `ps -E` would mix up. Empty for another user's process."""
    import ctypes

    sysctl = ctypes.CDLL(None).sysctl
    name, size, nothing = (ctypes.c_int * 3)(CTL_KERN, KERN_PROCARGS2, pid), ctypes.c_size_t(), ctypes.c_size_t()
    if sysctl(name, 3, None, ctypes.byref(size), None, nothing):
        return b""
    # A buffer with no room to spare gets the end of the block, and not its start.
    size.value = min(size.value + 4096, os.sysconf("SC_ARG_MAX"))
    block = ctypes.create_string_buffer(size.value)
    return b"" if sysctl(name, 3, block, ctypes.byref(size), None, nothing) else block.raw[: size.value]


class Darwin(Posix):
    family = "darwin"

    def __init__(
        self,
        ask: Callable[[Sequence[str]], str] = output_of,
        arguments: Callable[[int], bytes] = arguments_of,
        caffeinate: str = CAFFEINATE,
    ) -> None:
        super().__init__()
        self._ask, self._arguments, self._caffeinate = ask, arguments, caffeinate
        self._awake: subprocess.Popen[bytes] | None = None

    def machine_id(self) -> str:
        return self._sysctl("kern.bootsessionuuid") or os.uname().nodename

    def arch(self) -> str:
        # The agent's Python may be an Intel one under Rosetta, though the job's is not.
        machine = super().arch()
        return "arm64" if machine == "x86_64" and self._sysctl("hw.optional.arm64") == "1" else machine

    def interfaces(self) -> list[Interface]:
        ports = self._ask(["/usr/sbin/networksetup", "-listallhardwareports"])
        return formats.interfaces(self._ask(["/sbin/ifconfig", "-a"]), ports)

    def memory(self) -> Memory:
        total = int(self._sysctl("hw.memsize") or 0)
        return Memory(total, min(total, formats.available_memory(self._ask(["/usr/bin/vm_stat"]))))

    def metal_limit(self) -> int | None:
        if self.arch() != "arm64":
            return None
        answer = self._ask([sys.executable, "-I", "-S", "-c", metal.ASK])
        return metal.working_set(answer, self._sysctl("iogpu.wired_limit_mb"), int(self._sysctl("hw.memsize") or 0))

    def hides_listener(self, port: int) -> bool:
        """With SO_REUSEADDR, only a listener on the very same address stops a bind. Without it, so does TIME_WAIT."""
        return not _binds_strictly(port) and self.port_holder(port) is not None

    def port_holder(self, port: int) -> PortHolder | None:
        rows = self._rows(self._socket_owners(port, "LISTEN"))
        if not rows:  # lsof shows only our own
            listening = formats.is_listening(self._ask(["/usr/sbin/netstat", "-an", "-p", "tcp"]), port)
            return PortHolder(None, None, None) if listening else None
        # A server, rather than the workers that inherited its socket.
        pids = {row.process.pid for row in rows}
        process = next(row.process for row in rows if row.parent not in pids)
        line = self._ask(["/bin/ps", "-ww", "-o", "uid=", "-o", "command=", "-p", str(process.pid)])
        uid, _, command = line.strip().partition(" ")
        return PortHolder(process, user_name(int(uid)) if uid else None, command.strip() or None)

    def connected_to(self, port: int, pids: Sequence[int]) -> set[int]:
        return set(self._socket_owners(port, "ESTABLISHED", "-a", "-p", _listed(pids))) if pids else set()

    def name_problem(self, path: str) -> str | None:
        if any("\ud800" <= letter <= "\udfff" for letter in path):
            return "macOS allows only valid UTF-8 in a file name"
        if any(len(name) > MAX_NAME_LETTERS for name in path.split("/")):
            return f"a file name cannot be longer than {MAX_NAME_LETTERS} characters"
        return super().name_problem(path) if "\0" in path else None

    def become_supervisor(self) -> None:
        super().become_supervisor()
        self.stay_awake()

    def stay_awake(self) -> None:
        with suppress(OSError):
            argv = [self._caffeinate, "-i", "-s", "-w", str(os.getpid())]
            self._awake = self._awake or subprocess.Popen(argv, stdin=subprocess.DEVNULL)

    def reap_orphans(self, children: Sequence[int]) -> None:
        """launchd adopts every orphan. We only forget the groups that have emptied, before their numbers are reused."""
        for group in self._spawned.keys() - children:
            try:
                os.killpg(group, 0)
            except OSError:
                self._spawned.pop(group, None)

    def identify(self, pid: int) -> Process | None:
        return next((row.process for row in self._rows([pid])), None)

    def tagged(self, prefix: str, roots: Sequence[Process] = ()) -> dict[Process, str]:
        rows = [row for row in self._ps("-A") if row.process.pid != os.getpid()]
        if not rows:
            raise OSError("cannot list the processes: /bin/ps does not answer")
        groups = self._spawned if self._supervising else {}
        # macOS hides the variables of its own programs, such as sh and sleep, but not their group.
        tags = {row.process: self._tag(row.process.pid) or groups.get(row.group, "") for row in rows}
        matching = [process for process, tag in tags.items() if tag and tag.startswith(prefix)]
        return with_descendants([*matching, *roots], {row.process: row.parent for row in rows}, tags)

    def usage(self, pid: int) -> Usage | None:
        return next((row.usage for row in self._rows([pid])), None)

    def _is_stub(self, python: str) -> bool:
        if python != "/usr/bin/python3":
            return False
        return not os.path.isdir(self._ask(["/usr/bin/xcode-select", "-p"]).strip())

    def _tag(self, pid: int) -> str:
        return tag_among(formats.variables(self._arguments(pid)))

    def _sysctl(self, name: str) -> str:
        return self._ask(["/usr/sbin/sysctl", "-n", name]).strip()

    def _socket_owners(self, port: int, state: str, *selection: str) -> list[int]:
        argv = ["/usr/sbin/lsof", "-nPw", f"-iTCP:{port}", f"-sTCP:{state}", "-Fpn", *selection]
        return formats.socket_owners(self._ask(argv), port)

    def _rows(self, pids: Sequence[int]) -> list[formats.PsRow]:
        existing = [pid for pid in pids if _exists(pid)]
        return self._ps("-p", _listed(existing)) if existing else []

    def _ps(self, *selection: str) -> list[formats.PsRow]:
        columns = [word for column in formats.PS_COLUMNS for word in ("-o", f"{column}=")]
        return formats.processes(self._ask(["/bin/ps", *columns, *selection]))


def _binds_strictly(port: int) -> bool:
    """Spares a run of `lsof` for a port that nothing has used lately."""
    import socket

    try:
        for family in (socket.AF_INET, socket.AF_INET6):
            with socket.socket(family) as probe:
                probe.bind(("", port))
    except OSError:
        return False
    return True


def _exists(pid: int) -> bool:
    """Spares a run of `ps` for a process that has gone."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True


def _listed(pids: Sequence[int]) -> str:
    return ",".join(map(str, pids))

"""Windows: job objects in place of process groups, and events in place of signals."""

from __future__ import annotations

import ctypes
import importlib
import os
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Interface, Memory, PortHolder, Process, Usage
from launcher.host.system import places
from launcher.host.system.base import TAG, System
from launcher.host.system.lineage import with_descendants
from launcher.host.system.windows import names as windows_names
from launcher.host.system.windows import processes
from launcher.host.system.windows.api import Handle, kernel32, last_error

CREATE_SUSPENDED, NEW_PROCESS_GROUP = 0x4, 0x200
CTRL_BREAK = 1
EVENT_MODIFY_STATE = 0x2
LOCK_NOW, LOCK_EXCLUSIVE, ERROR_LOCK_VIOLATION = 0x1, 0x2, 33
LOCKED_BYTE = 1 << 30  # Windows' locks also bar reading, so take one far past the end
STAY_AWAKE = 0x80000001
NO_ERROR_DIALOGS = 0x8003
ARCHES = {"AMD64": "x86_64", "ARM64": "arm64"}
BATCH_SPECIALS = frozenset('"%!^&|<>()\r\n')


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", ctypes.c_void_p))


class _Tree(NamedTuple):
    leader: Process | None
    tag: str
    job: processes.Job


class Windows(System):
    family = "windows"

    def __init__(self) -> None:
        self._trees: list[_Tree] = []
        self._changing = threading.Lock()

    def machine_id(self) -> str:
        # Clones of one disk image share the GUID, but not the name.
        guid = _registry_value("HKEY_LOCAL_MACHINE", r"SOFTWARE\Microsoft\Cryptography", "MachineGuid")
        return f"{guid}/{os.environ.get('COMPUTERNAME', '')}"

    def user(self) -> str:
        return processes.user_of(os.getpid()) or os.environ.get("USERNAME", "")

    def arch(self) -> str:
        name = os.environ.get("PROCESSOR_ARCHITEW6432") or os.environ.get("PROCESSOR_ARCHITECTURE", "")
        return ARCHES.get(name, name.lower())

    def interfaces(self) -> list[Interface]:
        from launcher.host.system.windows import network

        return network.interfaces()

    def memory(self) -> Memory:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        if not kernel32.GlobalMemoryStatusEx(status):
            raise last_error()
        return Memory(status[1], status[2])

    def hides_listener(self, port: int) -> bool:
        """Only a listener on the very same address stops a bind."""
        return self.port_holder(port) is not None

    def port_holder(self, port: int) -> PortHolder | None:
        from launcher.host.system.windows import network

        for found in network.sockets(network.LISTENING):
            if found.local_port == port:
                return PortHolder(
                    self.identify(found.pid), processes.user_of(found.pid), processes.command_of(found.pid)
                )
        return None

    def connected_to(self, port: int, pids: Sequence[int]) -> set[int]:
        from launcher.host.system.windows import network

        connections = network.sockets(network.ESTABLISHED)
        return {found.pid for found in connections if found.remote_port == port and found.pid in pids}

    def lock(self, descriptor: int, *, shared: bool = False) -> bool:
        handle = Handle(importlib.import_module("msvcrt").get_osfhandle(descriptor))
        flags = LOCK_NOW if shared else LOCK_NOW | LOCK_EXCLUSIVE
        if kernel32.LockFileEx(handle, flags, 0, 1, 0, ctypes.byref(_Overlapped(offset=LOCKED_BYTE))):
            return True
        error = last_error()
        if getattr(error, "winerror", None) != ERROR_LOCK_VIOLATION:
            raise error
        return False

    def tool_folders(self) -> list[str]:
        own = (r"~\.local\bin", r"~\.cargo\bin", r"~\.pixi\bin", r"~\scoop\shims")
        shared = (r"%LOCALAPPDATA%\Microsoft\WinGet\Links", r"%ProgramData%\chocolatey\bin", r"%ProgramFiles%\Git\cmd")
        conda = [os.path.join(root, name) for root in _conda_roots() for name in ("Scripts", r"Library\bin")]
        return [*map(os.path.expanduser, own), *map(os.path.expandvars, shared), *conda]

    def pythons(self) -> list[str]:
        home = os.path.expanduser("~")
        store = os.path.expandvars(r"%LOCALAPPDATA%\Microsoft\WindowsApps")
        folders = [
            # The python.exe in WindowsApps may only open the Store. A real one from there has a folder of its own.
            *(folder for folder in places.path_folders() if not folder.lower().rstrip("\\").endswith("windowsapps")),
            *(os.path.join(venv, "Scripts") for venv in places.home_venvs(home)),
            *places.conda_environments(home, _conda_roots()),
            *_registered_pythons(),
            *places.entries(os.path.expandvars(r"%LOCALAPPDATA%\Programs\Python")),
            *places.entries(os.path.expandvars("%ProgramFiles%"), "Python3"),
            *places.entries(os.path.join(home, r".pyenv\pyenv-win\versions")),
            *places.uv_pythons(os.environ.get("UV_PYTHON_INSTALL_DIR") or os.path.expandvars(r"%APPDATA%\uv\python")),
            *places.entries(store, "PythonSoftwareFoundation."),
        ]
        return places.distinct_programs(os.path.join(folder, "python.exe") for folder in folders)

    def venv_python(self, folder: str) -> str:
        return os.path.join(folder, "Scripts", "python.exe")

    def name_problem(self, path: str) -> str | None:
        return windows_names.name_problem(path)

    def spawn_detached(self, argv: Sequence[str], message: bytes, log_path: str) -> None:
        from launcher.host.system.windows import detach

        with suppress(PermissionError):  # our job forbids it
            detach.start(argv, message, log_path, detach.BREAKAWAY_FROM_JOB, os.getcwd(), os.environ)
            return
        try:
            detach.start_through(detach.ask_wmi, argv, message, log_path)
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = f"Windows would end the job with this session, and WMI could not start it outside: {error}"
            remedy = "use OpenSSH for Windows 7.6 or later, or on a local host, a plain console window"
            raise Refused(Finding(problem, remedy)) from error

    def receive_message(self) -> bytes:
        with open(0, "rb", closefd=False) as stdin:
            return stdin.read()

    def stay_awake(self) -> None:
        kernel32.SetThreadExecutionState(ctypes.c_uint32(STAY_AWAKE))

    def become_supervisor(self) -> None:
        self.stay_awake()
        # Ranks inherit this. One that crashed would otherwise wait for a click on a desktop that nobody sees.
        kernel32.SetErrorMode(NO_ERROR_DIALOGS)

    def spawn(self, argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        if argv[0].lower().endswith((".bat", ".cmd")) and any(BATCH_SPECIALS.intersection(word) for word in argv[1:]):
            raise ValueError("cmd.exe would read a batch file's arguments as commands; name the program itself")
        child = subprocess.Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env={"PYTHONIOENCODING": "utf-8", **env},  # Python would write to a pipe in the ANSI code page
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            creationflags=CREATE_SUSPENDED | NEW_PROCESS_GROUP,  # it must start nothing before it is in its job
        )
        try:
            tree = _Tree(self.identify(child.pid), env.get(TAG, ""), processes.Job())
            tree.job.add(child.pid)
            processes.resume(child.pid)
        except OSError:
            child.kill()
            raise
        with self._changing:
            self._trees.append(tree)
        return child

    def reap_orphans(self, children: Sequence[int]) -> None:
        """Windows has no zombies, but an empty job is worth closing."""
        with self._changing:
            for tree in list(self._trees):
                if not (tree.leader and tree.leader.pid in children) and not tree.job.pids():
                    self._trees.remove(tree)
                    tree.job.close()

    def identify(self, pid: int) -> Process | None:
        return processes.identify(pid)

    def tagged(self, prefix: str, roots: Sequence[Process] = ()) -> dict[Process, str]:
        parents = {process: parent for process, parent in processes.parents().items() if process.pid != os.getpid()}
        trees = self._tree_by_pid()
        tags = {p: trees[p.pid].tag if p.pid in trees else processes.tag_of(p.pid) for p in parents}
        matching = [process for process, tag in tags.items() if tag and tag.startswith(prefix)]
        return with_descendants([*matching, *roots], parents, tags)

    def terminate(self, process: Process) -> None:
        """Ctrl-Break, which only a group that we started can get, and only through its leader. Others end at once."""
        tree = self._tree_by_pid().get(process.pid)
        leader = tree.leader if tree else None
        led = leader is not None and self.alive(leader)
        if not led or (process == leader and not kernel32.GenerateConsoleCtrlEvent(CTRL_BREAK, process.pid)):
            self.kill(process)

    def kill(self, process: Process) -> None:
        processes.kill(process)

    def usage(self, pid: int) -> Usage | None:
        return processes.usage(pid)

    def signal_name(self, returncode: int) -> str | None:
        return windows_names.crash_name(returncode)

    def request_stack(self, process: Process) -> None:
        """Nothing can reach a Python here while its GIL is held."""
        self.wake_hook(process, "")

    def wake_hook(self, process: Process, prefix: str) -> bool:
        with kernel32.OpenEventW(EVENT_MODIFY_STATE, False, f"Global\\ddpctl-stack-{process.pid}") as event:
            return bool(event and kernel32.SetEvent(event))

    def _tree_by_pid(self) -> dict[int, _Tree]:
        with self._changing:
            return {pid: tree for tree in self._trees for pid in tree.job.pids()}


def _conda_roots() -> list[str]:
    parents = [os.path.expanduser("~"), *map(os.path.expandvars, ("%LOCALAPPDATA%", "%ProgramData%"))]
    return [root for root in places.conda_roots(parents) if os.path.isdir(root)]


def _registered_pythons() -> Iterator[str]:
    """Lists the folders that installers have put in the registry (PEP 514)."""
    for hive in ("HKEY_CURRENT_USER", "HKEY_LOCAL_MACHINE"):
        for company in _registry_keys(hive, r"Software\Python"):
            for release in _registry_keys(hive, company):
                if folder := _registry_value(hive, rf"{release}\InstallPath", ""):
                    yield folder


def _registry_keys(hive: str, path: str) -> list[str]:
    winreg = importlib.import_module("winreg")
    with suppress(OSError), winreg.OpenKey(getattr(winreg, hive), path) as key:
        return [rf"{path}\{winreg.EnumKey(key, index)}" for index in range(winreg.QueryInfoKey(key)[0])]
    return []


def _registry_value(hive: str, path: str, name: str) -> str:
    winreg = importlib.import_module("winreg")
    with suppress(OSError), winreg.OpenKey(getattr(winreg, hive), path) as key:
        return str(winreg.QueryValueEx(key, name)[0])
    return ""

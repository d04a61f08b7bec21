"""What Linux and macOS do alike."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from launcher.contract.facts import Process
from launcher.host.system import places
from launcher.host.system.base import TAG, System

# Containers may allow a billion, and some programs close every possible descriptor in turn.
# macOS calls its hard limit infinite, and refuses more than a ceiling that depends on the model.
OPEN_FILE_LIMITS = (1048576, 245760, 122880, 61440, 24576, 10240)
HOMEBREW = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
MAX_NAME_BYTES = 255

# The shell leaves at once, so that ending the agent's process tree does not reach the supervisor.
# A background command gets no stdin unless it is handed one by another number.
DETACH = 'exec 3<&0; "$@" <&3 3<&- &'


class Posix(System):
    def __init__(self) -> None:
        self._supervising = False
        self._spawned: dict[int, str] = {}  # tags, by pid

    def user(self) -> str:
        return user_name(os.getuid())

    def arch(self) -> str:
        return os.uname().machine

    def lock(self, descriptor: int, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def tool_folders(self) -> list[str]:
        home = os.path.expanduser("~")
        own = [os.path.join(home, name) for name in (".local", ".cargo", ".pixi")]
        prefixes = [*own, home, *HOMEBREW, *self._conda_roots(home), "/opt/local", "/usr/local/cuda", "/snap", "/usr"]
        return [*(os.path.join(prefix, "bin") for prefix in prefixes), "/bin", "/usr/sbin", "/sbin"]

    def pythons(self) -> list[str]:
        home = os.path.expanduser("~")
        data = os.environ.get("XDG_DATA_HOME") or os.path.join(home, ".local/share")
        prefixes = [
            *places.home_venvs(home),
            *places.home_venvs("/opt"),
            *places.conda_environments(home, self._conda_roots(home)),
            *HOMEBREW,
            *places.entries("/Library/Frameworks/Python.framework/Versions"),
            *places.entries(os.path.join(os.environ.get("PYENV_ROOT") or os.path.join(home, ".pyenv"), "versions")),
            *places.entries(os.environ.get("UV_PYTHON_INSTALL_DIR") or os.path.join(data, "uv/python")),
            os.path.join(home, ".local"),
            "/opt/local",
            "/usr",
        ]
        folders = dict.fromkeys([*places.path_folders(), *(os.path.join(prefix, "bin") for prefix in prefixes)])
        found = places.distinct_programs(path for folder in folders for path in _python_names(folder))
        return [path for path in found if not self._is_stub(path)]

    def venv_python(self, folder: str) -> str:
        return os.path.join(folder, "bin", "python")

    def name_problem(self, path: str) -> str | None:
        if "\0" in path:
            return "a file name cannot hold a NUL character"
        if any(len(name.encode("utf-8", "replace")) > MAX_NAME_BYTES for name in path.split("/")):
            return f"a file name cannot be longer than {MAX_NAME_BYTES} bytes"
        return None

    def spawn_detached(self, argv: Sequence[str], message: bytes, log_path: str) -> None:
        with open(log_path, "ab") as log:
            shell = ["/bin/sh", "-c", DETACH, "sh", *argv]
            subprocess.run(shell, input=message, stdout=log, stderr=log, start_new_session=True)

    def receive_message(self) -> bytes:
        with open(0, "rb", closefd=False) as stdin:
            return stdin.read()

    def become_supervisor(self) -> None:
        self._supervising = True
        _raise_open_files_limit()
        # Ranks would inherit what `nohup` or a shell's `&` made us ignore. A handler is not inherited.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def spawn(self, argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        self._spawned[child.pid] = env.get(TAG, "")
        return child

    def terminate(self, process: Process) -> None:
        self._signal(process, signal.SIGTERM)
        self._signal(process, signal.SIGCONT)

    def kill(self, process: Process) -> None:
        self._signal(process, signal.SIGKILL)

    def signal_name(self, returncode: int) -> str | None:
        if returncode >= 0:
            return None
        try:
            return signal.Signals(-returncode).name
        except ValueError:
            return f"signal {-returncode}"

    def request_stack(self, process: Process) -> None:
        with suppress(PermissionError):
            self._signal(process, signal.SIGURG)

    def wake_hook(self, process: Process, prefix: str) -> bool:
        return wake_hook(prefix)

    def _signal(self, process: Process, number: int) -> None:
        if self.alive(process):
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _is_stub(self, python: str) -> bool:
        return False

    @staticmethod
    def _conda_roots(home: str) -> list[str]:
        roots = places.conda_roots([home, os.path.join(home, "opt"), "/opt"])
        casks = [f"/opt/homebrew/Caskroom/{name}/base" for name in ("miniforge", "miniconda")]
        return [root for root in (*roots, os.path.join(home, ".local/share/mamba"), *casks) if os.path.isdir(root)]


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:  # containers often run as a bare number
        return str(uid)


def wake_hook(prefix: str) -> bool:
    """Writes to the FIFO on which a rank's hook waits. Returns False if the hook with this `prefix` does not listen."""
    try:
        with open(os.open(prefix + ".bell", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb", buffering=0) as fifo:
            return bool(fifo.write(b"?"))
    except OSError:
        return False


def tag_among(variables: bytes) -> str:
    """Returns the tag in a block of NUL-separated NAME=VALUE entries, or ""."""
    _, found, rest = (b"\0" + variables).partition(b"\0" + TAG.encode() + b"=")
    return os.fsdecode(rest.partition(b"\0")[0]) if found else ""


def _python_names(folder: str) -> list[str]:
    usual = [os.path.join(folder, name) for name in ("python3", "python")]
    if os.path.basename(folder) == "shims":  # pyenv has one for every version, and most only print an error
        return usual
    return usual + [path for path in places.entries(folder, "python3.") if path.rpartition("python3.")[2].isdigit()]


def _raise_open_files_limit() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in OPEN_FILE_LIMITS:
        wanted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        if soft == resource.RLIM_INFINITY or wanted <= soft:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return

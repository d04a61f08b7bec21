"""What the rest of the host code needs from an operating system."""

from __future__ import annotations

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from launcher.contract.facts import Family, Interface, Memory, PortHolder, Process, Usage

TAG = "DDPCTL_TAG"  # in the environment of every rank, and so of its descendants


class System(ABC):
    family: Family
    cpu_sample = 0.1  # the fewest seconds over which `usage` shows a load

    # The machine

    @abstractmethod
    def machine_id(self) -> str:
        """Returns an id that is equal for two agents exactly if they share a loopback interface."""

    @abstractmethod
    def user(self) -> str: ...

    @abstractmethod
    def arch(self) -> str: ...

    @abstractmethod
    def interfaces(self) -> list[Interface]:
        """Lists the interfaces that are up and have an address, loopback included."""

    @abstractmethod
    def memory(self) -> Memory:
        """Returns the total and the free memory, within this container's limit, if it has one."""

    def metal_limit(self) -> int | None:
        """Returns how many bytes the GPU of a Mac with Apple silicon may use."""
        return None

    def amd_gpus(self) -> tuple[Memory, ...]:
        """Returns the memory of the AMD GPUs that have their own. Only Linux tells."""
        return ()

    def hides_listener(self, port: int) -> bool:
        """Checks for a listener that would not keep a server from binding all addresses. Linux has no such."""
        return False

    @abstractmethod
    def port_holder(self, port: int) -> PortHolder | None:
        """Finds who listens on this TCP port."""

    @abstractmethod
    def connected_to(self, port: int, pids: Sequence[int]) -> set[int]:
        """Returns those of `pids` that hold an established TCP connection whose far end has this port."""

    # Files and programs

    @abstractmethod
    def lock(self, descriptor: int, *, shared: bool = False) -> bool:
        """Try to lock an open file until it is closed or its process dies. Never waits."""

    def files_being_written(self) -> set[str]:
        """Returns the real paths of the files that this user's processes have open for writing, where that is known."""
        return set()

    @abstractmethod
    def tool_folders(self) -> list[str]:
        """Lists the usual places for programs that a non-interactive PATH lacks. They need not exist."""

    @abstractmethod
    def pythons(self) -> list[str]:
        """Lists interpreters, best first: on PATH, then venvs in the home, conda, Homebrew, pyenv and uv.

        Never a stub that opens an installer.
        """

    @abstractmethod
    def venv_python(self, folder: str) -> str:
        """Returns where a venv in `folder` keeps its interpreter."""

    @abstractmethod
    def name_problem(self, path: str) -> str | None:
        """Says why a file with this relative, /-separated path cannot exist here, if it cannot."""

    # Processes

    def prepare_to_detach(self) -> AbstractContextManager[object]:
        """Makes `detach` cheaper until the result is closed, where the system can. Call it before any thread starts."""
        return nullcontext()

    def stay_awake(self) -> None:  # noqa: B027 (a Linux host is not put to sleep for being idle)
        """Keeps the machine from sleeping, for the life of this process. It may be called again."""

    def detach(self, library: str, module: str, argument: str, message: bytes, log_path: str) -> None:
        """Runs the `main()` of a shipped module with one argument, detached as `spawn_detached` describes."""
        argv = [sys.executable, "-I", "-S", "-X", "utf8", os.path.join(library, "run.py"), module, argument]
        self.spawn_detached(argv, message, log_path)

    @abstractmethod
    def spawn_detached(self, argv: Sequence[str], message: bytes, log_path: str) -> None:
        """Start a supervisor that outlives the agent and the SSH session, with its output appended to `log_path`.

        `message` holds secrets. It reaches `receive_message` in the new process without touching argv or the disk.
        """

    @abstractmethod
    def receive_message(self) -> bytes: ...

    @abstractmethod
    def become_supervisor(self) -> None:
        """Adopts orphans, raises the open-files limit and keeps the machine awake, for the life of this process."""

    @abstractmethod
    def spawn(self, argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start a process in a group of its own, with no stdin and unbuffered pipes for stdout and stderr.

        `env[TAG]` is its tag.
        """

    @abstractmethod
    def reap_orphans(self, children: Sequence[int]) -> None:
        """Collect adopted processes that have ended, leaving `children` to their own waiters. Cheap."""

    @abstractmethod
    def identify(self, pid: int) -> Process | None:
        """Identifies the process with this pid. Returns None if there is none, or only its zombie."""

    def alive(self, process: Process) -> bool:
        """Checks whether that very process still runs, and not a later one with its pid."""
        return self.identify(process.pid) == process

    @abstractmethod
    def tagged(self, prefix: str, roots: Sequence[Process] = ()) -> dict[Process, str]:
        """Finds every live process whose tag starts with `prefix`, the live `roots`, and the descendants of both.

        In a supervisor, the orphans that it adopted too. Never the caller. Each maps to its own tag, else its
        nearest ancestor's, else "".
        """

    @abstractmethod
    def terminate(self, process: Process) -> None:
        """Ask it to end (SIGTERM), waking it if it is suspended. Does nothing if it is gone."""

    @abstractmethod
    def kill(self, process: Process) -> None:
        """End it now (SIGKILL). Does nothing if it is gone; raises PermissionError if it is another user's."""

    @abstractmethod
    def usage(self, pid: int) -> Usage | None: ...

    def private_memory(self, pid: int) -> int:
        """Counts the bytes that the process's end would add to the available memory."""
        usage = self.usage(pid)
        return usage.memory_bytes if usage else 0

    def identify_own(self, pid: int, tag: str) -> Process | None:
        """Identifies the process with this tag that knows itself as `pid`. In a container it has another outside."""
        return self.identify(pid)

    @abstractmethod
    def signal_name(self, returncode: int) -> str | None:
        """Names the signal (on Windows, the crash) that `Popen.returncode` stands for, if any."""

    @abstractmethod
    def request_stack(self, process: Process) -> None:
        """Make a Python that loaded `host/hook/sitecustomize.py` write its stack. Harmless to any other process.

        It works while the GIL is held, but shows one thread and no exception, and interrupts it: try `wake_hook` first.
        """

    @abstractmethod
    def wake_hook(self, process: Process, prefix: str) -> bool:
        """Ask the hook that was given `prefix` for all stacks and the exception. False if it cannot be asked so.

        The answer comes as soon as the GIL is free.
        """

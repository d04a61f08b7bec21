"""One attempt in one pod: torchrun and the ranks under it, until none is left."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Callable

from launcher.contract.history import Exited, Unwinding
from launcher.contract.records import from_data
from launcher.contract.victims import is_victim
from launcher.host import bell
from launcher.host.lines import hide_secrets, secret_forms
from launcher.kube.pod import output
from launcher.kube.pod.rank import Folder
from launcher.kube.pod.records import TAIL_BYTES, Settings

# A rank that only lost a peer says nothing of the cause, and the culprit may still be printing its traceback.
VICTIM_WAIT = 2.0
LAST_LOOK = 2.0  # at most; a rank that can answer does so at once


class Attempt:
    def __init__(
        self, settings: Settings, index: int, folder: Folder, torchrun: Sequence[str], program: Sequence[str]
    ) -> None:
        self._settings, self._folder, self._ranks = settings, folder, settings.ranks(index)
        self._exits: dict[str, Exited] = {}
        self._secrets = secret_forms(os.environ.get(name, "") for name in settings.secrets)
        # In a file, because torchrun would replace ${local_rank} in an argument.
        with open(folder.file("program"), "w") as file:
            json.dump(list(program), file)
        worker = ["--no-python", sys.executable, sys.argv[0], "rank", folder.scratch, str(folder.attempt)]
        with open(folder.file("torchrun"), "wb") as log:
            argv = [sys.executable, *torchrun[1:], *worker]
            self._torchrun = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=log)

    def state(self) -> str:
        """running, succeeded or failed."""
        self._collect()
        failed = [exited for exited in self._exits.values() if exited.code]
        if any(not _is_victim(exited) or time.time() > exited.time + VICTIM_WAIT for exited in failed):
            return "failed"
        return "succeeded" if len(self._exits) == len(self._ranks) and not failed else "running"

    def exits(self) -> tuple[Exited, ...]:
        """The likeliest culprit first."""

        def innocence(exited: Exited) -> tuple[bool, bool, bool, float]:
            return not exited.code, exited.ended_by_us and not exited.onset, _is_victim(exited), exited.began

        return tuple(sorted(map(self._with_last_look, self._exits.values()), key=innocence))

    def halt(self, *, look_first: bool) -> None:
        """SIGTERM, the grace time, SIGKILL. torchrun stays, since on pod 0 it holds the store."""
        self._collect()
        if look_first:
            self._take_last_look()
        with open(self._folder.file("halting"), "w"):
            pass
        _signal(self._work(), signal.SIGTERM)
        self._wait(lambda: not self._work(), self._settings.stop_grace)
        self._wait(lambda: not _signal(self._work(), signal.SIGKILL), 10)
        self._wait(lambda: len(self._exits) >= len(self._workers()), 5)

    def close(self) -> None:
        self._wait(lambda: not _signal(list(_descendants()), signal.SIGKILL), 10)

    def _take_last_look(self) -> None:
        """The culprit may still be unwinding, and would take its exception to the grave."""
        hooked = {self._read(f"{rank}.pid"): rank for rank in self._ranks}

        def lacking(*parts: str) -> list[int]:
            living = [pid for pid in self._work() if str(pid) in hooked]
            return [pid for pid in living if not all(self._read(f"{hooked[str(pid)]}.{part}") for part in parts)]

        for rank in self._ranks:
            bell.ring(self._folder.file(str(rank)))
        self._wait(lambda: not lacking("stack"), LAST_LOOK / 2)
        _signal(lacking("stack"), signal.SIGURG)  # for those that hold on to the GIL
        self._wait(lambda: not lacking("stack", "exception"), LAST_LOOK / 2)

    def _with_last_look(self, exited: Exited) -> Exited:
        with contextlib.suppress(ValueError):
            exited = exited._replace(
                unwinding=from_data(Unwinding, json.loads(self._read(f"{exited.source}.exception")))
            )
        return exited._replace(stack=self._read(f"{exited.source}.stack") or None)

    def _read(self, name: str) -> str:
        try:
            with open(self._folder.file(name), "rb") as file:
                return hide_secrets(file.read(), self._secrets).decode(errors="replace")
        except FileNotFoundError:
            return ""

    def _workers(self) -> list[int]:
        return [pid for pid, parent in _descendants().items() if parent == self._torchrun.pid]

    def _work(self) -> list[int]:
        """The ranks, and all that they started."""
        return [pid for pid, parent in _descendants().items() if self._torchrun.pid not in (pid, parent)]

    def _wait(self, condition: Callable[[], bool], patience: float) -> None:
        deadline = time.monotonic() + patience
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
            self._collect()

    def _collect(self) -> None:
        for rank in map(str, self._ranks):
            if rank not in self._exits and os.path.exists(self._folder.file(f"{rank}.exit")):
                with open(self._folder.file(f"{rank}.exit")) as file:
                    self._exits[rank] = from_data(Exited, json.load(file))
        # As the container's first process, this one inherits every orphan.
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] == self._torchrun.pid:
                    self._torchrun.returncode = os.waitstatus_to_exitcode(reaped[1])
                    self._torchrun_ended(self._torchrun.returncode)

    def _torchrun_ended(self, returncode: int) -> None:
        if os.path.exists(self._folder.file("halting")):
            return
        said = self._read("torchrun").rstrip().encode()
        output.write(self._folder.scratch, "torchrun", self._folder.attempt, said + b"\n" if said else b"")
        code = 128 - returncode if returncode < 0 else returncode or 1
        self._exits["torchrun"] = Exited(
            time.time(), "torchrun", code, stderr=said[-TAIL_BYTES:].decode(errors="replace")
        )


def _is_victim(exited: Exited) -> bool:
    return is_victim(exited.stderr[-2000:])


def _descendants() -> dict[int, int]:
    """The parent of each living process below this one. With hostPID, /proc shows the node's processes too."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent = file.read().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                children.setdefault(int(parent), []).append(int(name))
    found, pending = {}, [os.getpid()]
    for pid in pending:
        for child in children.pop(pid, []):
            found[child] = pid
            pending.append(child)
    return found


def _signal(pids: list[int], number: int) -> list[int]:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
    return pids

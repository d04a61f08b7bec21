"""Commands that an agent runs to their end for the controller: installers, `setup` and `exec`."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, Callable

from launcher.contract.environments import SetupKind, SetupLine
from launcher.contract.errors import Finding, Refused
from launcher.contract.records import from_data, to_data
from launcher.host.agent.session import Session
from launcher.host.runs.cleanup import STALE_GRACE, end_all
from launcher.host.runs.lines import LineCutter, secret_forms
from launcher.host.runs.rundir import take_lock, write_whole
from launcher.host.system.base import TAG

TAIL_LINES = 15
MAX_LINE = 400
REPORT_EVERY = 0.2


def run_to_end(
    session: Session,
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    secrets: Mapping[str, str],
    keep: Callable[[bytes], None],
    clock: Callable[[], float] = time.monotonic,
) -> int:
    """Runs a command and returns its exit code. `keep` gets whole lines of its output, with the secrets hidden.

    Whatever the command started dies if the agent ends first. What it leaves behind once it has finished is the user's.
    """
    system, tag = session.system, f"command {os.urandom(8).hex()}|"

    def pump(pipe: IO[bytes]) -> None:
        cutter = LineCutter(secret_forms(secrets.values()))
        with pipe:
            while data := os.read(pipe.fileno(), 65536):
                keep(cutter.feed(data, clock()))
        keep(cutter.finish())

    with _guard(session, tag):
        process = system.spawn(argv, cwd, {**env, **secrets, TAG: tag})
        pumps = [threading.Thread(target=pump, args=(pipe,), daemon=True) for pipe in (process.stdout, process.stderr)]
        for thread in pumps:
            thread.start()
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            try:
                session.check_not_stopped()
                if session.closing.is_set():
                    raise Refused(Finding("it was interrupted"))
            except Refused:
                end_all(system, lambda: system.tagged(tag), STALE_GRACE)
                raise
    for thread in pumps:
        thread.join(1)  # a daemon that the command left behind may keep the pipe open
    return process.returncode


@contextlib.contextmanager
def _guard(session: Session, tag: str) -> Iterator[None]:
    argv = [sys.executable, "-I", "-S", os.path.join(session.library, "run.py"), "launcher.host.programs.guard", tag]
    guard = subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    word = b""
    try:
        yield
        word = b"."
    finally:
        guard.communicate(word)


class CommandRunner:
    """Runs the commands of one install or `setup`. Their output goes to a log, with the secrets hidden."""

    def __init__(
        self,
        session: Session,
        emit: Callable[[SetupLine], None],
        kind: SetupKind,
        cwd: str,
        log: str,
        secrets: Mapping[str, str],
    ) -> None:
        self._session, self._emit, self._kind, self._cwd, self._secrets = session, emit, kind, cwd, secrets
        self.log = log
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._reported = 0.0
        open(log, "wb").close()
        emit(SetupLine(kind, ""))

    def run(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        """Runs one command, and returns its exit code."""
        self._tail.clear()
        return run_to_end(self._session, argv, self._cwd, env, self._secrets, self._keep)

    def failure(self, what: str, code: int, remedy: str) -> Refused:
        signal = self._session.system.signal_name(code)
        ending = f"was ended by {signal}" if signal else f"failed with exit code {code}"
        said = "".join(f"\n    {line}" for line in list(self._tail))
        home = os.path.join(os.path.expanduser("~"), "")
        log = "~/" + self.log[len(home) :] if self.log.startswith(home) else self.log
        return Refused(Finding(f"{what} {ending}{said and ':'}{said}", f"{remedy}; the whole output is in {log}"))

    def _keep(self, data: bytes) -> None:
        lines = [line.rstrip()[:MAX_LINE] for line in data.decode("utf-8", "replace").splitlines() if line.strip()]
        self._tail.extend(lines)
        with contextlib.suppress(OSError), open(self.log, "ab") as log:  # a full disk must not stall the command
            log.write(data)
        if lines and time.monotonic() > self._reported + REPORT_EVERY:
            self._reported = time.monotonic()
            self._emit(SetupLine(self._kind, lines[-1]))


def once(session: Session, stem: str, launch: str, work: Callable[[], None]) -> None:
    """Does the work once for a launch: of the hosts that share a file system, the rest get the first's outcome."""
    while (descriptor := take_lock(session.system, f"{stem}.lock", 0.5)) is None:
        if session.closing.is_set():
            raise Refused(Finding("it was interrupted"))
    try:
        record = outcome(stem)
        if record.get("launch") == launch:
            if record["findings"]:
                raise Refused(*(from_data(Finding, each) for each in record["findings"]))
            return
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"{stem}.json")
        try:
            work()
        except Refused as error:
            with contextlib.suppress(OSError):
                write_whole(f"{stem}.json", json.dumps({"launch": launch, "findings": to_data(error.findings)}))
            raise
        write_whole(f"{stem}.json", json.dumps({"launch": launch, "findings": []}))
    finally:
        os.close(descriptor)


def outcome(stem: str) -> dict[str, Any]:
    """Reads what `once` recorded. It is empty if the work has never finished."""
    try:
        with open(f"{stem}.json", encoding="utf-8") as file:
            return dict(json.load(file))
    except (OSError, ValueError):
        return {}

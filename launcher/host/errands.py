"""Commands that an agent runs to their end for the controller: installers and `setup`."""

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

from launcher.contract.environments import Step
from launcher.contract.errors import Finding, Refused
from launcher.contract.records import from_data, to_data
from launcher.host.lines import LineCutter, secret_forms
from launcher.host.rundir import take_lock, write_whole
from launcher.host.session import Session
from launcher.host.sweep import STALE_GRACE, end_all
from launcher.host.system.base import TAG

TAIL_LINES = 15
MAX_LINE = 400
REPORT_EVERY = 0.2


class Errand:
    """One piece of work, of one or more commands. Their output goes to a log, with the secrets hidden."""

    def __init__(self, session: Session, kind: str, cwd: str, log: str, secrets: Mapping[str, str]) -> None:
        self._session, self._kind, self._cwd, self._secrets = session, kind, cwd, secrets
        self.log = log
        self._tail: collections.deque[str] = collections.deque(maxlen=TAIL_LINES)
        self._reported = 0.0
        open(log, "wb").close()
        session.emit(Step(kind, ""))

    def run(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        """The exit code. Whatever the command started dies if the agent ends first."""
        system, tag = self._session.system, f"errand {os.urandom(8).hex()}|"
        self._tail.clear()
        with self._guard(tag):
            process = system.spawn(argv, self._cwd, {**env, **self._secrets, TAG: tag})
            pipes = (process.stdout, process.stderr)
            pumps = [threading.Thread(target=self._pump, args=(pipe,), daemon=True) for pipe in pipes]
            for pump in pumps:
                pump.start()
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
                if self._session.closing.is_set():
                    end_all(system, lambda: system.tagged(tag), STALE_GRACE)
                    raise Refused(Finding("it was interrupted"))
        for pump in pumps:
            pump.join(0.5)  # a daemon that `setup` left behind may keep the pipe open
        return process.returncode

    def failure(self, what: str, code: int, remedy: str) -> Refused:
        signal = self._session.system.signal_name(code)
        ending = f"was ended by {signal}" if signal else f"failed with exit code {code}"
        said = "".join(f"\n    {line}" for line in list(self._tail))
        home = os.path.join(os.path.expanduser("~"), "")
        log = "~/" + self.log[len(home) :] if self.log.startswith(home) else self.log
        return Refused(Finding(f"{what} {ending}{said and ':'}{said}", f"{remedy}; the whole output is in {log}"))

    @contextlib.contextmanager
    def _guard(self, tag: str) -> Iterator[None]:
        runner = os.path.join(self._session.library, "run.py")
        argv = [sys.executable, "-I", "-S", runner, "launcher.host.programs.guard", tag]
        guard = subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
        word = b""
        try:
            yield
            word = b"."
        finally:
            guard.communicate(word)

    def _pump(self, pipe: IO[bytes]) -> None:
        cutter = LineCutter(secret_forms(self._secrets.values()))
        with pipe:
            while data := os.read(pipe.fileno(), 65536):
                self._keep(cutter.feed(data, time.monotonic()))
        self._keep(cutter.finish())

    def _keep(self, data: bytes) -> None:
        lines = [line.rstrip()[:MAX_LINE] for line in data.decode("utf-8", "replace").splitlines() if line.strip()]
        self._tail.extend(lines)
        with contextlib.suppress(OSError), open(self.log, "ab") as log:  # a full disk must not stall the command
            log.write(data)
        if lines and time.monotonic() > self._reported + REPORT_EVERY:
            self._reported = time.monotonic()
            self._session.emit(Step(self._kind, lines[-1]))


def once(session: Session, stem: str, launch: str, work: Callable[[], None]) -> None:
    """Of the hosts that share a file system, the first does the work for this launch and the rest get its outcome."""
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
    """Empty if the work has never been brought to an end."""
    try:
        with open(f"{stem}.json", encoding="utf-8") as file:
            return dict(json.load(file))
    except (OSError, ValueError):
        return {}

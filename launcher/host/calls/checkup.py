"""`doctor`'s work on a host. The slow parts run between `begin` and `finish`, while the network is probed."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

from launcher.contract.checkup import Condition, Torch
from launcher.contract.records import from_data
from launcher.host import condition
from launcher.host.environment import compose
from launcher.host.ports import Ports
from launcher.host.programs import canary, torch_check
from launcher.host.rundir import is_locked, write_whole
from launcher.host.session import Session

TORCH_PATIENCE = 90.0  # a first import from a network file system can take a minute
RESOLVER_PATIENCE = 2.0


class _Trials:
    def __init__(self, session: Session, python: str | None, env: dict[str, str], addresses: list[str]) -> None:
        self._session, self._deadline = session, time.monotonic() + RESOLVER_PATIENCE
        self._lookups = [threading.Thread(target=_look_up, args=(each,), daemon=True) for each in addresses]
        for lookup in self._lookups:
            lookup.start()
        self._process = None
        if python:
            scratch = tempfile.mkdtemp(prefix="ddpctl-")
            session.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            self._process = subprocess.Popen(
                [python, os.path.join(session.library, "run.py"), torch_check.__name__],
                env=compose({**env, "DDPCTL_STORE": os.path.join(scratch, "store")}, [os.path.dirname(python)]),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            session.cleanup.callback(self._process.kill)

    def resolver_stalls(self) -> bool:
        for lookup in self._lookups:
            lookup.join(max(0.0, self._deadline - time.monotonic()))
        return any(lookup.is_alive() for lookup in self._lookups)

    def torch(self) -> Torch | None:
        process = self._process
        if process is None:
            return None
        try:
            output = process.communicate(timeout=TORCH_PATIENCE)[0]
            signal = self._session.system.signal_name(process.returncode)
            ending = f"Python crashed with {signal}" if signal else f"Python exited with code {process.returncode}"
        except subprocess.TimeoutExpired as error:
            process.kill()
            output, ending = error.output or b"", f"it takes more than {TORCH_PATIENCE:.0f} s"
        said = output.decode("utf-8", "replace").split(torch_check.MARK)[1:]
        found = from_data(Torch, json.loads(said[-1].splitlines()[0])) if said else Torch("import")
        return found if found.error or found.step == "done" else found._replace(error=ending)


def clock(session: Session) -> float:
    return time.time()


def begin(session: Session, python: str | None, env: dict[str, str], addresses: list[str]) -> None:
    """`python` is one that has torch, and `addresses` are those of peers, to try the resolver with."""
    _trials(session).append(_Trials(session, python, env, addresses))


def finish(session: Session, workdir: str) -> Condition:
    trials = _trials(session).pop()
    stalls = trials.resolver_stalls()
    return condition.examine(session, workdir)._replace(resolver_stalls=stalls, torch=trials.torch())


def start_canary(session: Session, python: str | None, env: dict[str, str]) -> str:
    """Returns its name, once it runs."""
    name = os.urandom(8).hex()
    folder, runner = _canary_folder(session, name), os.path.join(session.library, "run.py")
    os.makedirs(folder)
    message = json.dumps([[python or sys.executable, runner, canary.__name__], compose(env)]).encode()
    argv = [sys.executable, "-I", "-S", "-X", "utf8", runner, canary.__name__, folder]
    session.system.spawn_detached(argv, message, os.path.join(folder, "log"))
    deadline = time.monotonic() + canary.PATIENCE
    while not os.path.exists(os.path.join(folder, canary.BEGUN)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return name


def listen(session: Session) -> tuple[int, str]:
    """A port for canaries to dial, and the token that it answers with."""
    ports = Ports(session)
    session.holding("ports").callback(ports.answerer.close)
    return ports.any(), ports.answerer.token


def ask_canary(session: Session, name: str, dials: list[dict[str, Any]]) -> dict[str, Any]:
    """Whether it is alive; then what it reached, or else its last words."""
    folder = _canary_folder(session, name)
    lock = os.path.join(folder, canary.LOCK)
    try:
        if not is_locked(session.system, lock):
            return {"alive": False}
        write_whole(os.path.join(folder, canary.ORDERS), json.dumps(dials))
        while is_locked(session.system, lock) and not session.closing.wait(0.02):
            pass
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, canary.RESULT), "rb") as file:
            return {"alive": True, "reaches": json.load(file)}
        with open(os.path.join(folder, "log"), encoding="utf-8", errors="replace") as log:
            said = log.read().strip().rpartition("\n")[2]
        return {"alive": bool(said), "error": said}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _trials(session: Session) -> list[_Trials]:
    return session.keep("trials", list)


def _canary_folder(session: Session, name: str) -> str:
    return os.path.join(session.state, "canaries", os.path.basename(name))


def _look_up(address: str) -> None:
    """As torch's store does for each end of each connection."""
    with contextlib.suppress(OSError):
        socket.gethostbyaddr(address)  # not getnameinfo, which stops all of Python's threads while it waits

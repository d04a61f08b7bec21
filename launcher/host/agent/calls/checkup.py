"""`doctor`'s work on a host. The slow parts run between `begin` and `finish`, while the network is probed."""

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
from collections.abc import Sequence
from typing import NamedTuple, Optional

from launcher.contract.checkup import HostHealth, Torch
from launcher.contract.facts import Survey
from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data, to_data
from launcher.host.agent import diagnostics
from launcher.host.agent.ports import Ports
from launcher.host.agent.session import Session
from launcher.host.programs import canary, torch_check
from launcher.host.runs.rundir import is_locked, write_whole
from launcher.host.system import activation
from launcher.host.system.environment import compose

TORCH_TIMEOUT = 90.0  # a first import from a network file system can take a minute
RESOLVER_TIMEOUT = 2.0


class Listening(NamedTuple):
    port: int
    token: str  # what the port answers with


class CanaryReport(NamedTuple):
    alive: bool
    reaches: tuple[Reach, ...] = ()
    error: Optional[str] = None  # the last line of its output, if it could not dial


class _Trials:
    def __init__(
        self, session: Session, python: Optional[str], env: dict[str, str], addresses: list[str], survey: Survey
    ) -> None:
        self._session, self._deadline = session, time.monotonic() + RESOLVER_TIMEOUT
        self._lookups = [threading.Thread(target=_look_up, args=(each,), daemon=True) for each in addresses]
        for lookup in self._lookups:
            lookup.start()
        self._process = None
        if python:
            scratch = tempfile.mkdtemp(prefix="ddpctl-")
            session.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            base = activation.variables(session.system, survey.activation, survey.workdir)
            self._process = subprocess.Popen(
                [*survey.prefix, python, os.path.join(session.library, "run.py"), torch_check.__name__],
                env=compose(
                    {**env, "DDPCTL_STORE": os.path.join(scratch, "store")}, [os.path.dirname(python)], base=base
                ),
                cwd=survey.workdir if survey.prefix and os.path.isdir(survey.workdir) else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            session.cleanup.callback(self._process.kill)

    def resolver_stalls(self) -> bool:
        for lookup in self._lookups:
            lookup.join(max(0.0, self._deadline - time.monotonic()))
        return any(lookup.is_alive() for lookup in self._lookups)

    def torch(self) -> Optional[Torch]:
        process = self._process
        if process is None:
            return None
        try:
            output = process.communicate(timeout=TORCH_TIMEOUT)[0]
            signal = self._session.system.signal_name(process.returncode)
            ending = f"Python crashed with {signal}" if signal else f"Python exited with code {process.returncode}"
        except subprocess.TimeoutExpired as error:
            process.kill()
            output, ending = error.output or b"", f"it takes more than {TORCH_TIMEOUT:.0f} s"
        said = output.decode("utf-8", "replace").split(torch_check.MARK)[1:]
        found = from_data(Torch, json.loads(said[-1].splitlines()[0])) if said else Torch("import")
        return found if found.error or found.step == "done" else found._replace(error=ending)


def clock(session: Session) -> float:
    return time.time()


def begin(session: Session, python: Optional[str], env: dict[str, str], addresses: list[str], survey: Survey) -> None:
    """Starts the slow checks: importing torch in `python`, and looking up the peers' `addresses`."""
    _trials(session).append(_Trials(session, python, env, addresses, survey))


def finish(session: Session, workdir: str) -> HostHealth:
    trials = _trials(session).pop()
    stalls = trials.resolver_stalls()
    return diagnostics.examine(session, workdir)._replace(resolver_stalls=stalls, torch=trials.torch())


def start_canary(session: Session, python: Optional[str], env: dict[str, str]) -> str:
    """Detaches a canary, and returns its name once it runs."""
    name = os.urandom(8).hex()
    folder, runner = _canary_folder(session, name), os.path.join(session.library, "run.py")
    os.makedirs(folder)
    message = json.dumps([[python or sys.executable, runner, canary.__name__], compose(env)]).encode()
    session.system.detach(session.library, canary.__name__, folder, message, os.path.join(folder, "log"))
    deadline = time.monotonic() + canary.TIMEOUT
    while not os.path.exists(os.path.join(folder, canary.BEGUN)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return name


def listen(session: Session) -> Listening:
    """Opens a port for canaries to dial."""
    ports = Ports(session)
    session.holding("ports").callback(ports.answerer.close)
    return Listening(ports.any(), ports.answerer.token)


def ask_canary(session: Session, name: str, dials: Sequence[Dial]) -> CanaryReport:
    """Has a canary dial its peers, if it is still alive, and removes its folder."""
    folder = _canary_folder(session, name)
    lock = os.path.join(folder, canary.LOCK)
    try:
        if not is_locked(session.system, lock):
            return CanaryReport(False)
        write_whole(os.path.join(folder, canary.ORDERS), json.dumps(to_data(dials)))
        while is_locked(session.system, lock) and not session.closing.wait(0.02):
            pass
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, canary.RESULT), "rb") as file:
            return CanaryReport(True, from_data(tuple[Reach, ...], json.load(file)))
        with open(os.path.join(folder, "log"), encoding="utf-8", errors="replace") as log:
            said = log.read().strip().rpartition("\n")[2]
        return CanaryReport(bool(said), error=said)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _trials(session: Session) -> list[_Trials]:
    return session.keep("trials", list)


def _canary_folder(session: Session, name: str) -> str:
    return os.path.join(session.state, "canaries", os.path.basename(name))


def _look_up(address: str) -> None:
    """Looks up an address's name, as torch's store does for each end of each connection."""
    with contextlib.suppress(OSError):
        socket.gethostbyaddr(address)  # not getnameinfo, which stops all of Python's threads while it waits

"""The host's end of `attach`."""

import contextlib
import json
import os
from typing import NamedTuple, Optional

from launcher.contract.errors import Finding, Refused
from launcher.host.agent.session import Session
from launcher.host.runs import breakpoints
from launcher.host.runs.journal import read_history
from launcher.host.runs.rundir import RunDir, take_lock, write_whole

POLL, POLLS = 0.02, 25


class Stop(NamedTuple):
    """A rank that waits in `breakpoint()`."""

    rank: int
    trial: Optional[int]
    where: str
    run: str  # the folder
    prefix: str


class Reply(NamedTuple):
    output: str
    waiting: bool  # for another command


def find(session: Session, job: str, host: str) -> list[Stop]:
    latest, found = session.job(job, host).find(None), []
    for run in (latest, *latest.trials()) if latest else ():
        for source, prefix in breakpoints.waiting(run).items():
            with contextlib.suppress(FileNotFoundError), open(f"{prefix}.prompt", encoding="utf-8") as file:
                if _is_running(run, source):
                    found.append(Stop(int(source), run.plan().run.trial, file.read(), run.path, prefix))
    return found


def attach(session: Session, stop: Stop) -> None:
    """Becomes the only controller that talks to this rank, until `detach` or the agent's end."""
    descriptor = take_lock(session.system, f"{stop.prefix}.lock", 2)
    if descriptor is None:
        raise Refused(Finding(f"another ddpctl is attached to rank {stop.rank}", "leave that one with Ctrl-D"))
    session.holding("debugger").callback(os.close, descriptor)
    with contextlib.suppress(FileNotFoundError):
        os.remove(f"{stop.prefix}.reply")


def detach(session: Session) -> None:
    session.holding("debugger").close()


def send(session: Session, stop: Stop, command: str) -> None:
    write_whole(f"{stop.prefix}.command", command)


def receive(session: Session, stop: Stop) -> Optional[Reply]:
    """Returns pdb's answer, or None if it has not come in half a second."""
    path = f"{stop.prefix}.reply"
    is_running = _is_running(RunDir(session.system, stop.run), str(stop.rank))
    for _ in range(POLLS):
        if os.path.exists(path):
            with open(path, encoding="utf-8") as file:
                reply = Reply(**json.load(file))
            os.remove(path)  # it may show a secret
            return reply
        if not is_running:
            return Reply("", False)
        session.closing.wait(POLL)
    return None


def _is_running(run: RunDir, source: str) -> bool:
    life = read_history(run).lives.get(source)
    return bool(life and life.spawned and run.system.alive(life.spawned.process))

"""Receiving the project: `begin`, then `receive` for each batch of files, then `finish`."""

from __future__ import annotations

import contextlib
import json
import os
import zlib

from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.sync import Difference
from launcher.host.journal import under_way
from launcher.host.rundir import JobDir, in_use_lock, take_lock
from launcher.host.session import Session
from launcher.host.workdir import Workdir


def begin(session: Session, workdir: str, digest: str) -> Difference | None:
    """The blob is the manifest. Without one, the answer is None unless the folder is up to date."""
    holding = session.holding("sync")
    holding.close()
    try:
        folder = _lock(session, session.folder(workdir))
        if folder.digest == digest and folder.untouched():
            holding.close()
            return Difference()
        if not session.blob:
            holding.close()
            return None
        changes = folder.compare(json.loads(zlib.decompress(session.blob)))
        if changes.write or changes.delete:
            _refuse_if_in_use(session, folder.path, [*changes.write, *changes.delete])
        _current(session)[:] = [folder]
        holding.callback(_save_what_came, session)
        for name in changes.delete:
            folder.delete(name)
        aside = tuple(name for name in changes.set_aside if folder.set_aside(name))
        if not changes.write:
            finish(session, digest)
    except BaseException:
        holding.close()
        raise
    return Difference(tuple(changes.write), len(changes.delete), tuple(changes.keep), aside, folder.aside)


def receive(session: Session, pieces: list[tuple[str, str, int, bool]]) -> None:
    """Each piece is a path, its signature, its share of the blob, and whether it ends the file."""
    if not _current(session):
        return  # an earlier batch failed, and has said why
    data, offset = memoryview(session.blob), 0
    try:
        for name, signature, size, last in pieces:
            _current(session)[0].receive(name, signature, data[offset : offset + size], last)
            offset += size
    except BaseException:
        session.holding("sync").close()
        raise


def finish(session: Session, digest: str | None) -> None:
    with session.holding("sync"):
        if _current(session):
            _current(session).pop().save(digest)


def _current(session: Session) -> list[Workdir]:
    return session.keep("workdir", list)


def _save_what_came(session: Session) -> None:
    with contextlib.suppress(OSError, IndexError):
        _current(session).pop().save(None)


def _lock(session: Session, path: str) -> Workdir:
    """Hosts that share a file system take turns, and all but the first find nothing to do."""
    own = os.path.dirname(in_use_lock(path))
    if not os.path.exists(in_use_lock(path)):
        os.makedirs(own, exist_ok=True)
        with open(os.path.join(own, ".gitignore"), "w") as ignored, open(in_use_lock(path), "a"):
            ignored.write("*\n")
    while (descriptor := take_lock(session.system, os.path.join(own, "sync.lock"), 1)) is None:
        if session.closing.is_set():
            raise Refused(Finding("another sync is under way"))
    session.holding("sync").callback(os.close, descriptor)
    return Workdir(session.system, path)


def _refuse_if_in_use(session: Session, path: str, names: list[str]) -> None:
    """The lock tells of any user's job, but one that began before the folder's first sync has none."""
    descriptor = take_lock(session.system, in_use_lock(path), 1)
    if descriptor is not None:
        session.holding("sync").callback(os.close, descriptor)
    job = _job_in(session, path)
    if job or descriptor is None:
        user = f"the job {job}" if job else "another job"
        message = f"{user} is running in {path}, where the sync would change {names[0]}"
        raise Refused(Finding(message, "stop that job, give this one its own `workdir`, or pass --no-sync"))


def _job_in(session: Session, path: str) -> str | None:
    for job in JobDir.all(session.system, session.state):
        with contextlib.suppress(OSError, ValueError, DdpctlError):
            run = job.find(None)
            if run and under_way(run):
                plan = run.plan()
                if os.path.realpath(plan.host.workdir) == os.path.realpath(path) and plan.run.procs[plan.host.name]:
                    return plan.run.job
    return None

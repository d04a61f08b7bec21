"""Receiving the project: `begin`, then `receive` for each batch of files, then `finish`."""

import contextlib
import json
import os
import zlib
from collections.abc import Sequence
from typing import Optional

from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.sync import Answers, Difference, Piece
from launcher.host.agent.session import Session
from launcher.host.agent.workdir import UNTOLD, Workdir
from launcher.host.runs.journal import under_way
from launcher.host.runs.rundir import JobDir, in_use_lock, names_in, take_lock
from launcher.host.transfer import draft


def begin(
    session: Session, workdir: str, digest: str, manifest: Optional[bytes], answers: Optional[Answers] = None
) -> Optional[Difference]:
    """Compares the folder with a packed manifest. Without one, the answer is None unless the folder is up to date."""
    holding, path = session.holding("sync"), session.folder(workdir)
    holding.close()
    if answers and os.path.exists(os.path.join(path, answers.probe)):
        return Difference()  # the workdir is the project, on a disk that the controller shares
    if not answers and not os.path.exists(in_use_lock(path)) and set(names_in(path)) - {".ddpctl"}:
        return Difference(question=())
    try:
        folder = _lock(session, path)
        if folder.is_at(digest):
            holding.close()
            return Difference()
        if manifest is None:
            holding.close()
            return None
        signatures = json.loads(zlib.decompress(manifest))
        for name in answers.left_out if answers else ():
            folder.known.pop(name, None)
        changes = folder.compare(signatures)
        if not answers and (changes.delete or changes.set_aside or changes.keep):
            holding.close()
            return Difference(question=tuple(changes.delete))
        if changes.write or changes.delete:
            _refuse_if_in_use(session, folder.path, [*changes.write, *changes.delete])
            draft.require_room(path, folder.room_needed(signatures, changes))
        _current(session)[:] = [folder]
        holding.callback(_save_what_came, session)
        for name in changes.delete:
            folder.delete(name)
        for name in changes.set_aside:
            folder.set_aside(name)
        if not changes.write:
            finish(session, digest)
    except BaseException:
        holding.close()
        raise
    return Difference(tuple(changes.write), len(changes.delete), tuple(changes.keep), folder.untold())


def told(session: Session, folders: Sequence[str]) -> None:
    """Notes that the user now knows of the files in these folders."""
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            os.remove(folder + UNTOLD)


def adopt(session: Session, name: str, signature: str) -> None:
    """Puts a file in place that the calls of `transfer` have brought."""
    folder = _current(session)[0]
    folder.adopt(name, signature, draft.draft_path(draft.drafts_in(folder.path), name))
    draft.tidy(draft.drafts_in(folder.path))


def receive(session: Session, pieces: Sequence[Piece], content: bytes) -> None:
    """Writes a batch. `content` holds the bytes of all its pieces, in order."""
    if not _current(session):
        return  # an earlier batch failed, and has said why
    data, offset = memoryview(content), 0
    try:
        for name, signature, size, last in pieces:
            _current(session)[0].receive(name, signature, data[offset : offset + size], last)
            offset += size
    except BaseException:
        session.holding("sync").close()
        raise


def finish(session: Session, digest: Optional[str]) -> None:
    with session.holding("sync"):
        if _current(session):
            _current(session).pop().save(digest)


def _current(session: Session) -> list[Workdir]:
    return session.keep("workdir", list)


def _save_what_came(session: Session) -> None:
    with contextlib.suppress(OSError, IndexError):
        _current(session).pop().save(None)


def _lock(session: Session, path: str) -> Workdir:
    """Locks the folder. Hosts that share a file system take turns, and all but the first find nothing to do."""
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
    """Refuses to change files under a running job.

    The lock shows any user's job. One that began before the folder's first sync has no lock, so plans are read too.
    """
    descriptor = take_lock(session.system, in_use_lock(path), 1)
    if descriptor is not None:
        session.holding("sync").callback(os.close, descriptor)
    job = _job_in(session, path)
    if job or descriptor is None:
        user = f"the job {job}" if job else "another job"
        message = f"{user} is running in {path}, where the sync would change {names[0]}"
        raise Refused(Finding(message, "stop that job, give this one its own `workdir`, or pass --no-sync"))


def _job_in(session: Session, path: str) -> Optional[str]:
    for job in JobDir.all(session.system, session.state):
        with contextlib.suppress(OSError, ValueError, DdpctlError):
            run = job.find(None)
            if run and under_way(run):
                plan = run.plan()
                if os.path.realpath(plan.host.workdir) == os.path.realpath(path) and plan.run.procs[plan.host.name]:
                    return plan.run.job
    return None

"""Receiving files. For each batch: `begin`, then `write` or `fetch` until no block is missing, then `finish`."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

from launcher.contract.blocks import FileInfo, Hashed
from launcher.contract.errors import Finding, Refused
from launcher.contract.status import Endpoint
from launcher.host.agent.session import Session
from launcher.host.runs.rundir import take_lock
from launcher.host.transfer import draft
from launcher.host.transfer.inbox import Inbox, is_current
from launcher.host.transfer.peers import Peer, PeerError, PeerServer

LOCK_WAIT = 40.0  # longer than the lease of an agent whose controller was cut off


class Stale(NamedTuple):
    index_in_list: int
    growth: int  # how much more of the disk it will take once it is in place
    extra: int  # and how much more than that until then, while the old version is still there


class Placed(NamedTuple):
    set_aside: tuple[str, ...] = ()
    aside_folder: str = ""


def reserve(session: Session, folder: str, push: str) -> Optional[str]:
    """Takes the folder for one push, until `release`. Returns None if a host that shares the disk has done so."""
    path, holding = session.folder(folder), session.holding("transfer")
    holding.close()
    drafts = draft.drafts_in(path)
    os.makedirs(drafts, exist_ok=True)
    mark, lock = draft.inside(drafts, push), os.path.join(drafts, "lock")
    try:
        open(mark, "x").close()
    except FileExistsError:
        return None
    holding.callback(draft.tidy, drafts)
    holding.callback(_remove, mark)
    descriptor = take_lock(session.system, lock, LOCK_WAIT)
    if descriptor is None:
        raise Refused(Finding(f"another push into {path} is under way", "wait for it"))
    holding.callback(_remove_lock_if_last, lock, mark)
    holding.callback(os.close, descriptor)
    return path


def release(session: Session) -> None:
    session.holding("transfer").close()


def compare(session: Session, folder: str, files: Sequence[FileInfo]) -> list[Stale]:
    """Finds the files that the folder lacks, or has with another size or time."""
    stale = []
    for index, info in enumerate(files):
        target = draft.inside(folder, info.name)
        if problem := session.system.name_problem(info.name):
            raise Refused(Finding(f"{info.name} cannot exist here: {problem}", "rename it"))
        if os.path.isdir(target):
            raise Refused(Finding(f"{target} is a folder here", "rename it, or choose another place with --to"))
        if not is_current(target, info):
            needed = max(0, info.size - draft.size_of(draft.draft_path(draft.drafts_in(folder), info.name)))
            extra = min(needed, draft.size_of(target))
            stale.append(Stale(index, needed - extra, extra))
    return stale


def require_room(session: Session, folder: str, needed: int) -> None:
    draft.require_room(folder, needed)


def serve(session: Session, address: str, secret: str, timeout: float) -> int:
    """Lets hosts that know the secret fetch the blocks of each batch, until `release`. Returns the port."""

    def answer(request: dict[str, Any]) -> Iterator[Mapping[str, object]]:
        return _inbox(session)[0].serve(request["blocks"])

    server = PeerServer(address, secret, timeout, answer)
    session.holding("transfer").callback(server.close)
    return server.port


def begin(session: Session, folder: str, files: Sequence[Hashed]) -> list[tuple[int, int]]:
    """Returns the blocks that this host needs, each as a file's index and a block's."""
    _inbox(session)[:] = [Inbox(session.folder(folder), files)]
    return missing(session)


def missing(session: Session) -> list[tuple[int, int]]:
    """The same, before another try."""
    _inbox(session)[0].set_stuck(False)
    return _inbox(session)[0].missing()


def write(session: Session, blocks: Sequence[tuple[int, int, bytes]]) -> None:
    for index, block, data in blocks:
        try:
            _inbox(session)[0].write((index, block), data)
        except draft.Damaged as error:
            raise Refused(Finding(f"{error} changed while it was being sent", "try again")) from None


def fetch(
    session: Session, emit: Callable[[int], None], source: Endpoint, secret: str, timeout: float
) -> Optional[str]:
    """Takes the missing blocks from another host, and emits their sizes. Returns why it did not get them all."""
    inbox, unreported = _inbox(session)[0], 0
    try:
        with contextlib.closing(Peer(source, secret, timeout)) as peer:
            for size in inbox.fetch(peer):
                unreported += size
                if unreported >= 2**22:
                    emit(unreported)
                    unreported = 0
        return "it sent too little" if inbox.missing() else None
    except PeerError as error:
        return str(error)
    except draft.Damaged as error:
        return f"its {error} differs"
    finally:
        emit(unreported)
        inbox.set_stuck(True)


def finish(session: Session, rename: bool) -> Placed:
    """Completes the batch's drafts. With `rename` they take their places, and a newer file there is set aside."""
    inbox = _inbox(session).pop()
    if inbox.missing():
        raise Refused(Finding("the transfer is incomplete", "try again"))
    aside, moved = draft.aside_folder(inbox.folder), []
    for index, each in inbox.drafts.items():
        each.finish()
        target, info = inbox.targets[index], each.info
        if rename:
            is_newer = info.modified and os.path.isfile(target) and os.stat(target).st_mtime_ns > info.modified
            if is_newer and not draft.same_content(each.path, target):
                draft.set_aside(target, aside, info.name)
                moved.append(info.name)
            draft.place(each.path, target)
    draft.tidy(draft.drafts_in(inbox.folder))
    return Placed(tuple(moved), aside)


def _inbox(session: Session) -> list[Inbox]:
    return session.keep("inbox", list)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def _remove_lock_if_last(lock: str, mark: str) -> None:
    """A push that waits for the lock has a mark, and needs the same lock file."""
    with contextlib.suppress(OSError):
        if set(os.listdir(os.path.dirname(lock))) == {os.path.basename(lock), os.path.basename(mark)}:
            os.remove(lock)

"""Sending results to the controller."""

import glob
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO, Callable, Literal, NamedTuple, Optional

from launcher.contract.blocks import block_hash, blocks_of, hash_at
from launcher.host.agent.session import Session
from launcher.host.transfer.formats import ends_of, is_log, is_whole

WRITER_WAIT = 3.0  # in all, for a job to finish writing the files
_TICK = 2.0  # seconds; the coarsest file times


class File(NamedTuple):
    name: str  # relative and /-separated, for the controller
    path: str  # on the host
    size: int
    modified: int  # in nanoseconds
    mode: int


class Listing(NamedTuple):
    files: list[File]
    unreadable: list[str]  # each a path and the reason
    other_links: list[str]  # that lead to no file
    outside: Optional[str] = None  # the folder that the names start at, if it is not the workdir


class Request(NamedTuple):
    file: File
    known: list[bytes]  # the block hashes of the controller's old copy, and of what an earlier pull left


class Opened(NamedTuple):
    """The version of a file whose blocks follow. It may be newer than the one that was listed."""

    file: File
    is_cut_short: bool


class Block(NamedTuple):
    number: int
    hash: bytes
    data: bytes  # empty if the controller has it


class Closed(NamedTuple):
    name: str
    outcome: Literal["whole", "changing", "gone", "unreadable"]
    detail: str = ""


class Item(NamedTuple):
    """One of the three."""

    opened: Optional[Opened] = None
    block: Optional[Block] = None
    closed: Optional[Closed] = None


def find(session: Session, workdir: str, path: str, skip: Optional[str]) -> Listing:
    """Lists the files at a path or a pattern, leaving out the folder `skip`."""
    base = session.folder(workdir)
    wanted = os.path.expanduser(path)
    literal = os.path.join(base, wanted)
    if os.path.exists(literal):
        tops = [literal]
        fixed = os.path.normpath(literal)
        outer = os.path.dirname(fixed)
    else:
        tops = sorted(glob.glob(os.path.join(glob.escape(base), wanted)))
        # Names start before the first wildcard, so that no two matches get the same one.
        fixed = outer = os.path.normpath(os.path.join(base, os.path.dirname(re.split(r"[*?\[]", wanted)[0])))
    root = base if os.path.join(fixed, "").startswith(os.path.join(base, "")) else outer
    listing = Listing([], [], [], None if root == base else root)

    def note(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):  # a live job may remove an old checkpoint
            listing.unreadable.append(f"{error.filename} ({error.strerror})")

    for top in map(os.path.normpath, tops):
        for file in _files(top, skip, note):
            name = os.path.relpath(file, root).replace(os.sep, "/")
            try:
                status = os.stat(file)
            except OSError as error:
                if os.path.islink(file) and not isinstance(error, PermissionError):
                    listing.other_links.append(name)
                else:
                    note(error)
                continue
            if stat.S_ISREG(status.st_mode):
                listing.files.append(File(name, file, status.st_size, status.st_mtime_ns, status.st_mode))
            elif stat.S_ISDIR(status.st_mode):
                listing.other_links.append(name)
    return listing


def send(session: Session, emit: Callable[[Item], None], requests: Sequence[Request]) -> None:
    """Sends the files block by block, and says of each whether it stayed the same while it was read."""
    writers, waited = _Writers(session), 0.0
    for request in requests:
        while True:
            closed = _send_once(session, emit, request, writers)
            if closed.outcome != "changing" or waited >= WRITER_WAIT or session.closing.wait(0.25):
                break
            waited += 0.25
        emit(Item(closed=closed))


class _Writers:
    """Knows which files are open for writing. It looks again only for a file that has changed since its last look."""

    def __init__(self, session: Session) -> None:
        self._system = session.system
        self._open: set[str] = set()
        self._looked_at = 0.0

    def have(self, path: str, status: os.stat_result) -> bool:
        real = os.path.realpath(path)
        if real in self._open or status.st_ctime > self._looked_at - _TICK:
            self._looked_at, self._open = time.time(), self._system.files_being_written()
        return real in self._open


def _send_once(session: Session, emit: Callable[[Item], None], request: Request, writers: _Writers) -> Closed:
    name, path = request.file.name, request.file.path
    try:
        with open(path, "rb") as file:
            before = os.fstat(file.fileno())
            if not is_log(name) and writers.have(path, before):
                return Closed(name, "changing")
            _send_blocks(session, emit, request, file, before)
            after = os.fstat(file.fileno())
    except FileNotFoundError:
        return Closed(name, "gone")
    except OSError as error:
        return Closed(name, "unreadable", f"{path} ({error.strerror})")
    is_same = (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    has_grown = is_log(name) and after.st_size >= before.st_size
    return Closed(name, "whole" if (is_same or has_grown) and not session.closing.is_set() else "changing")


def _send_blocks(
    session: Session, emit: Callable[[Item], None], request: Request, file: BinaryIO, status: os.stat_result
) -> None:
    size, name = status.st_size, request.file.name
    is_cut_short = is_whole(name, size, *ends_of(file, size)) is False
    emit(Item(opened=Opened(request.file._replace(size=size, modified=status.st_mtime_ns), is_cut_short)))
    for number, data in enumerate(blocks_of(file, size)):
        if session.closing.is_set():
            return
        digest = block_hash(data)
        is_known = any(hash_at(hashes, number) == digest for hashes in request.known)
        emit(Item(block=Block(number, digest, b"" if is_known else data)))


def _files(top: str, skip: Optional[str], on_error: Callable[[OSError], None]) -> Iterator[str]:
    """Walks a folder. A link to a file counts as that file. A link to a folder is listed, and not followed."""
    if os.path.realpath(top) == skip:
        return
    if not os.path.isdir(top):
        yield top
        return
    for folder, folders, names in os.walk(top, onerror=on_error):
        folders[:] = sorted(f for f in folders if f != ".ddpctl" and os.path.realpath(os.path.join(folder, f)) != skip)
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        yield from (os.path.join(folder, name) for name in sorted(names + links))

"""Sending results to the controller."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator

from launcher.host.session import Session

BLOCK = 2**19


def find(session: Session, workdir: str, path: str, skip: str | None) -> list[tuple[str, str, int, int, int]]:
    """Each file's name for the controller, its path here, and its size, time and mode."""
    base = session.folder(workdir)
    wanted = os.path.expanduser(path)
    literal = os.path.join(base, wanted)
    found = []
    for top in [literal] if os.path.exists(literal) else sorted(glob.glob(os.path.join(glob.escape(base), wanted))):
        top = os.path.normpath(top)
        root = base if os.path.join(top, "").startswith(os.path.join(base, "")) else os.path.dirname(top)
        for file in _files(top, skip):
            try:
                status = os.stat(file)
            except FileNotFoundError:
                continue
            if stat.S_ISREG(status.st_mode):
                name = os.path.relpath(file, root).replace(os.sep, "/")
                found.append((name, file, status.st_size, status.st_mtime_ns, status.st_mode))
    return found


def send(session: Session, paths: list[str]) -> None:
    """Each item is a block of the file with that index; an empty one ends it."""
    for index, path in enumerate(paths):
        with open(path, "rb") as file:
            left = os.fstat(file.fileno()).st_size  # a log that is still growing must not keep us for ever
            while not session.closing.is_set() and (block := file.read(min(BLOCK, left))):
                session.emit(index, block)
                left -= len(block)
        session.emit(index)


def _files(top: str, skip: str | None) -> Iterator[str]:
    """A link to a file counts as that file. Links to folders are not followed."""
    if not os.path.isdir(top):
        yield top
    for folder, folders, names in os.walk(top, onerror=_refuse if os.path.isdir(top) else None):
        folders[:] = sorted(f for f in folders if f != ".ddpctl" and os.path.realpath(os.path.join(folder, f)) != skip)
        yield from (os.path.join(folder, name) for name in sorted(names))


def _refuse(error: OSError) -> None:
    raise error

"""Sending results to the controller."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
from collections.abc import Iterator

from launcher.host.session import Session

BLOCK = 2**19


def find(session: Session, workdir: str, path: str, skip: str | None) -> list[tuple[str, str, int, int, int]]:
    """Each file's name for the controller, its path here, and its size, time and mode."""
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
    found = []
    for top in map(os.path.normpath, tops):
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
    """Each item is a block of the file with that index; an empty one ends it. A file that has gone gets none."""
    for index, path in enumerate(paths):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            left = os.fstat(file.fileno()).st_size  # a log that is still growing must not keep us for ever
            while not session.closing.is_set() and (block := file.read(min(BLOCK, left))):
                session.emit(index, block)
                left -= len(block)
            session.emit(index)


def _files(top: str, skip: str | None) -> Iterator[str]:
    """A link to a file counts as that file. Links to folders are not followed."""
    if os.path.realpath(top) == skip:
        return
    if not os.path.isdir(top):
        yield top
    for folder, folders, names in os.walk(top, onerror=_refuse if os.path.isdir(top) else None):
        folders[:] = sorted(f for f in folders if f != ".ddpctl" and os.path.realpath(os.path.join(folder, f)) != skip)
        yield from (os.path.join(folder, name) for name in sorted(names))


def _refuse(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):  # a live job may remove an old checkpoint
        raise error

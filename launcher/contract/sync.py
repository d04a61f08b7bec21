"""How a sync describes files.

A manifest maps each /-separated path to a signature: `MODE:SIZE:HASH` for a file, `link:TARGET` for a symlink.
"""

from typing import NamedTuple, Optional

LINK = "link:"
UNKNOWN = ":-1:"  # follows the mode of a file that changed while it was being sent


def content_hash(path: str) -> str:
    import hashlib

    hashed = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(2**18):
            hashed.update(block)
    return hashed.hexdigest()[:24]


def plain_mode(mode: int) -> int:
    """Reduces a file's mode to what a sync keeps: whether it is executable, and whether it is private."""
    return (0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700)


class Copy(NamedTuple):
    """One version of the project, in one folder of a host."""

    workdir: str
    digest: str  # of its manifest


class Piece(NamedTuple):
    """A part of a file, in a batch whose bytes travel together."""

    name: str
    signature: str
    size: int
    last: bool


class Answers(NamedTuple):
    """What a host must know before it moves or deletes anything."""

    probe: str  # a file that is in the project for the moment, and so in a workdir that is the project
    left_out: tuple[str, ...]  # files that the manifest lacks only because the sync now leaves them out


class Aside(NamedTuple):
    """The host's own files that a sync has moved, of which no controller has told the user yet."""

    folder: str
    names: tuple[str, ...]


class Difference(NamedTuple):
    wanted: tuple[str, ...] = ()  # to be sent
    deleted: int = 0
    kept: tuple[str, ...] = ()  # changed on the host, and left as they are
    set_aside: tuple[Aside, ...] = ()
    # If not None, nothing was done: the host needs `Answers`. These are the files that it would delete.
    question: Optional[tuple[str, ...]] = None

"""How a sync describes files.

A manifest maps each /-separated path to a signature: `MODE:SIZE:HASH` for a file, `link:TARGET` for a symlink.
"""

from typing import NamedTuple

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
    """Only two things carry over: whether it runs, and whether it is private."""
    return (0o755 if mode & 0o100 else 0o644) & (0o777 if mode & 0o044 else 0o700)


class Difference(NamedTuple):
    wanted: tuple[str, ...] = ()  # to be sent
    deleted: int = 0
    kept: tuple[str, ...] = ()  # changed on the host, and left as they are
    set_aside: tuple[str, ...] = ()  # the host's own versions, moved to `aside_folder`
    aside_folder: str = ""

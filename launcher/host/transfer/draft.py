"""A file that is arriving. It gets its name only once it is whole. Until then, a later transfer can resume it."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from typing import Callable

from launcher.contract import wording
from launcher.contract.blocks import BLOCK, FileInfo, block_count, block_hash, block_size, hash_at, read_block
from launcher.contract.errors import Finding, Refused

ABANDONED_AFTER = 7 * 24 * 3600
_BINARY = getattr(os, "O_BINARY", 0)


class Damaged(Exception):
    """A block does not match its hash, as when its file changed at the sender."""


def drafts_in(folder: str) -> str:
    return os.path.join(folder, ".ddpctl", "partial")


def draft_path(drafts: str, name: str) -> str:
    return os.path.join(drafts, hashlib.sha256(name.encode("utf-8", "surrogatepass")).hexdigest()[:32])


def size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def inside(folder: str, name: str) -> str:
    """Joins a folder and a name that came from another machine."""
    parts = name.split("/")
    if any(part in ("", ".", "..") or os.path.basename(part) != part or "\0" in part for part in parts):
        raise Refused(Finding(f"{name!r} is not a path inside {folder}"))
    return os.path.join(folder, *parts)


def require_room(folder: str, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        message = f"the disk is full: {folder} needs {wording.size(needed)} more, and {wording.size(free)} is free"
        raise Refused(Finding(message, "free some space there, or use a folder on another disk"))


def tidy(drafts: str) -> None:
    """Deletes the drafts that no transfer has come back for, and then the folder if it is empty."""
    with contextlib.suppress(OSError):
        for name in os.listdir(drafts):
            if os.path.getctime(os.path.join(drafts, name)) < time.time() - ABANDONED_AFTER:
                os.remove(os.path.join(drafts, name))
        os.rmdir(drafts)
        os.rmdir(os.path.dirname(drafts))


def same_content(one: str, other: str) -> bool:
    with open(one, "rb") as first, open(other, "rb") as second:
        while (data := first.read(BLOCK)) == second.read(BLOCK):
            if not data:
                return True
    return False


def place(draft: str, target: str) -> None:
    """Gives a finished draft its name, in one step for anyone who reads the target."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(draft, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        beside = os.path.join(os.path.dirname(target), f".ddpctl-{os.path.basename(draft)}")
        try:
            shutil.copy2(draft, beside, follow_symlinks=False)
            os.replace(beside, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(beside)
        os.remove(draft)


def set_aside(path: str, folder: str, name: str) -> None:
    """Moves a file that is in the way to `name` in `folder`."""
    target = inside(folder, name)
    while os.path.lexists(target):
        target += "~"
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.move(path, target)


def aside_folder(folder: str) -> str:
    return os.path.join(folder, ".ddpctl", "replaced", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")


class Draft:
    """`basis` is an earlier version of the file, whose unchanged blocks need not travel."""

    def __init__(self, drafts: str, info: FileInfo, basis: str) -> None:
        self.info, self.path, self._basis = info, draft_path(drafts, info.name), basis
        self._resumed, self._basis_size = size_of(self.path), size_of(basis) if os.path.isfile(basis) else 0
        os.makedirs(drafts, exist_ok=True)
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | _BINARY, info.mode | 0o600))

    def missing(self, hashes: bytes, after_each: Callable[[], None] = lambda: None) -> Iterator[int]:
        for index in range(block_count(self.info.size)):
            if not self.reuse(index, hash_at(hashes, index)):
                yield index
            after_each()

    def reuse(self, index: int, expected: bytes) -> bool:
        """Takes a block from what arrived earlier, or from the basis. Returns False if neither has it."""
        size = self.info.size
        end = index * BLOCK + block_size(size, index)
        if end <= self._resumed and block_hash(read_block(self.path, size, index)) == expected:
            return True
        try:
            data = read_block(self._basis, size, index) if end <= self._basis_size else b""
        except OSError:
            return False
        if not data or block_hash(data) != expected:
            return False
        self._put(index, data)
        return True

    def write(self, index: int, expected: bytes, data: bytes) -> None:
        if len(data) != block_size(self.info.size, index) or block_hash(data) != expected:
            raise Damaged(self.info.name)
        self._put(index, data)

    def finish(self, *, durable: bool = False) -> None:
        """A large or `durable` file is flushed to the disk, so that a power cut cannot leave its name without data."""
        with open(self.path, "r+b") as file:
            file.truncate(self.info.size)
            if durable or self.info.size >= BLOCK:
                os.fsync(file.fileno())
        if self._resumed:  # it may have been made for a version with another mode
            os.chmod(self.path, os.stat(self.path).st_mode & (self.info.mode | 0o600) | self.info.mode & 0o100)
        if self.info.modified:
            os.utime(self.path, ns=(self.info.modified, self.info.modified))

    def discard(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path)

    def _put(self, index: int, data: bytes) -> None:
        try:
            with open(self.path, "r+b") as file:
                file.seek(index * BLOCK)
                file.write(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._basis) from None

"""How files travel: in blocks, each with a hash. The receiver checks every block, and asks only for those it lacks."""

import hashlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

BLOCK = 2**20
HASH_SIZE = 16


class FileInfo(NamedTuple):
    name: str  # relative and /-separated
    size: int
    mode: int = 0o644
    modified: int = 0  # in nanoseconds. With 0, the copy gets the time of its arrival


class Hashed(NamedTuple):
    info: FileInfo
    hashes: bytes  # of its blocks, joined


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def block_size(size: int, index: int) -> int:
    return min(BLOCK, size - index * BLOCK)


def block_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:HASH_SIZE]


def hash_at(hashes: bytes, index: int) -> bytes:
    return hashes[index * HASH_SIZE : (index + 1) * HASH_SIZE]


def blocks_of(file: BinaryIO, size: int) -> Iterator[bytes]:
    """Reads the first `size` bytes. If the file has shrunk, the last blocks are short or empty."""
    for index in range(block_count(size)):
        yield file.read(block_size(size, index))


def read_block(path: str, size: int, index: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(index * BLOCK)
        return file.read(block_size(size, index))

"""What a file's name and its first and last bytes say about it. Nothing here is unpickled or run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from typing import BinaryIO

SAMPLE = 2**16 + 22  # the end of a zip file's directory is at most this far from the file's end
_LOG = re.compile(
    r"\.(log|out|err|csv|tsv|jsonl|wandb)$|tfevents|(^|[/_.-])(logs?|stdout|stderr|output)([_.-][^/]*)?\.txt$"
)
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)$|(ckpt|checkpoint|snapshot)[^/]*(/.*)?$", re.IGNORECASE)
_SOURCE = (".py", ".pyc", ".ipynb", ".md", ".sh", ".yaml", ".yml", ".toml")
_OLD_TORCH = b"\x80\x02\x8a\x0a"  # pickles, followed by raw tensors


def is_log(name: str) -> bool:
    """Whether such a file only grows, so that any part of it from its start is of use."""
    return bool(_LOG.search(name))


def is_like_a_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.search(name)) and not is_log(name) and not name.endswith(_SOURCE)


def ends_of(file: BinaryIO, size: int) -> tuple[bytes, bytes]:
    file.seek(0)
    head = file.read(min(SAMPLE, size))
    file.seek(max(0, size - SAMPLE))
    tail = file.read(min(SAMPLE, size))
    file.seek(0)
    return head, tail


def sample_of(head: bytes, tail: bytes) -> str:
    """A hash that tells most files of one size apart, without reading them."""
    return hashlib.sha256(head + tail).hexdigest()[:16]


def is_whole(name: str, size: int, head: bytes, tail: bytes) -> bool | None:
    """Checks that a file of a known format was written to its end. Returns None for any other format."""
    suffix = os.path.splitext(name)[1]
    if not size:
        return False if suffix in (".pt", ".pth", ".ckpt", ".safetensors", ".npz", ".pkl", ".json") else None
    if head.startswith(b"PK\x03\x04") and suffix != ".distcp":  # torch.save and numpy.savez
        return b"PK\x05\x06" in tail
    if suffix == ".safetensors":
        return _is_whole_safetensors(size, head)
    if suffix == ".json" and head.lstrip()[:1] in (b"{", b"["):
        return tail.rstrip()[-1:] in (b"}", b"]")
    is_pickle = head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    if is_pickle and suffix in (".pkl", ".pickle") and not head.startswith(_OLD_TORCH):
        return tail.endswith(b".")
    return None


def _is_whole_safetensors(size: int, head: bytes) -> bool | None:
    start = 8 + int.from_bytes(head[:8], "little")
    if head[8:9] == b"{" and start > size:
        return False
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        tensors = [entry for name, entry in json.loads(head[8:start]).items() if name != "__metadata__"]
        return bool(size >= start + max((entry["data_offsets"][1] for entry in tensors), default=0))
    return None

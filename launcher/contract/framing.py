"""Messages between a controller and an agent: two lengths, a JSON object, then raw bytes."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional

_LENGTHS = struct.Struct("!II")
MAX_PART = 256 * 2**20


class FramingError(Exception):
    """The stream holds something other than frames."""


class Frame(NamedTuple):
    head: dict[str, Any]
    blob: bytes = b""


def pack(head: Mapping[str, object]) -> bytes:
    """Encodes a frame. A record becomes the list of its fields, and `bytes` its start and end in the raw part."""
    parts: list[bytes] = []
    size = 0

    def convert(value: object) -> object:
        nonlocal size
        if isinstance(value, bytes):
            parts.append(value)
            size += len(value)
            return size - len(value), size
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence):
            return list(value)
        raise TypeError(f"a {type(value).__name__} cannot be sent")

    text = json.dumps(head, separators=(",", ":"), default=convert).encode()
    return b"".join((_LENGTHS.pack(len(text), size), text, *parts))


class FrameReader:
    def __init__(self, read: Callable[[], bytes], already_read: bytes = b"") -> None:
        self._read = read
        self._buffer = bytearray(already_read)

    def next(self) -> Optional[Frame]:
        """Reads the next frame. Returns None once the stream has ended, even in the middle of a frame."""
        if not self._fill(_LENGTHS.size):
            return None
        head_size, blob_size = _LENGTHS.unpack_from(self._buffer)
        if max(head_size, blob_size) > MAX_PART:
            raise FramingError(f"unexpected output {bytes(self._buffer[:80])!r}")
        middle = _LENGTHS.size + head_size
        end = middle + blob_size
        if not self._fill(end):
            return None
        try:
            head = json.loads(self._buffer[_LENGTHS.size : middle])
        except (ValueError, RecursionError):
            head = None
        if not isinstance(head, dict):
            raise FramingError(f"unexpected output {bytes(self._buffer[:80])!r}")
        blob = bytes(memoryview(self._buffer)[middle:end])
        del self._buffer[:end]
        return Frame(head, blob)

    def _fill(self, size: int) -> bool:
        while len(self._buffer) < size:
            data = self._read()
            if not data:
                return False
            self._buffer += data
        return True

"""A process's log: numbered lines in a few segment files.

A segment is named `SOURCE.FIRST_LINE.log`. It holds records: a carriage return, which no line contains, the header
`FIRST_LINE LINES BYTES TIME`, and then the lines.
A reader's cursor is a line number, and a gap in the numbers is exactly what was dropped.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from launcher.host.runs.journal import APPEND, Reserve
from launcher.host.runs.rundir import names_in

SEGMENTS = 8
_MARK = b"\r"


class Record(NamedTuple):
    first: int
    lines: int
    time: float
    body: bytes

    @property
    def end(self) -> int:
        return self.first + self.lines


def segments_in(folder: str) -> dict[str, list[int]]:
    """Each source's segments, by first line."""
    found: dict[str, list[int]] = {}
    for name in names_in(folder):
        parts = name.split(".")
        if len(parts) == 3 and parts[1].isdigit() and parts[2] == "log":
            found.setdefault(parts[0], []).append(int(parts[1]))
    return {source: sorted(firsts) for source, firsts in found.items()}


def _segment(folder: str, source: str, first: int) -> str:
    return os.path.join(folder, f"{source}.{first}.log")


def _next_record(file: BinaryIO, wanted_from: int) -> Record | None:
    """Read one record, without its body if that is before `wanted_from`. None at the end, or if it is incomplete."""
    header = file.readline(100)
    try:
        first, lines, size, time = header.split()
        record, length = Record(int(first), int(lines), float(time), b""), int(size)
    except ValueError:
        return None
    if not header.endswith(b"\n"):
        return None
    if length and record.end <= wanted_from:
        file.seek(length - 1, os.SEEK_CUR)
        return record if file.read(1) else None
    body = file.read(length)
    # On a full disk half a record is taken back, and another may take its place while we read.
    whole = len(body) == length and _MARK not in body and body.count(b"\n") == record.lines
    return record._replace(body=body) if whole else None


def _backwards(file: BinaryIO) -> Iterator[Record]:
    position = file.seek(0, os.SEEK_END)
    while position:
        size = min(position, 2**14)
        position = file.seek(position - size)
        block = file.read(size)
        mark = len(block)
        while (mark := block.rfind(_MARK, 0, mark)) >= 0:
            file.seek(position + mark)
            if record := _next_record(file, 0):
                yield record


def last_record(folder: str, source: str, segments: list[int]) -> Record | None:
    """The last record with lines; but its `end` counts any that were dropped after it."""
    end = 0
    for first in reversed(segments):
        with contextlib.suppress(FileNotFoundError), open(_segment(folder, source, first), "rb") as file:
            for record in _backwards(file):
                end = max(end, record.end)
                if record.lines:
                    return record._replace(first=end - record.lines)
    return Record(end, 0, 0.0, b"") if end else None


class LogWriter:
    """Writes one log. On a full disk it neither blocks nor raises, and counts the lines that it drops."""

    def __init__(self, folder: str, source: str, max_size: int, reserve: Reserve) -> None:
        self._folder, self._source, self._reserve = folder, source, reserve
        self._segment_size = max_size // SEGMENTS
        self._segments = segments_in(folder).get(source, [])
        last = last_record(folder, source, self._segments)
        self._next = self._written = last.end if last else 0
        self._descriptor: int | None = None
        self._size = 0
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            self._rotate()

    def write(self, body: bytes, time: float) -> None:
        body = body.replace(_MARK, b"")
        with self._lock:
            while body:
                # No record may be larger than a segment, or a small cap would not hold.
                cut = body.rfind(b"\n", 0, self._segment_size) + 1 or body.index(b"\n") + 1
                self._write(body[:cut], time)
                body = body[cut:]

    def account(self, time: float) -> None:
        """Let readers count the lines that were dropped at the very end."""
        with self._lock:
            if self._written < self._next and self._descriptor is not None:
                header = b"%b%d 0 0 %.6f\n" % (_MARK, self._next, time)
                if self._reserve.append(self._descriptor, header):
                    self._written = self._next
                    self._size += len(header)

    def _write(self, body: bytes, time: float) -> None:
        lines = body.count(b"\n")
        data = b"%b%d %d %d %.6f\n%b" % (_MARK, self._next, lines, len(body), time, body)
        with contextlib.suppress(OSError):
            if self._descriptor is None or (self._size and self._size + len(data) > self._segment_size):
                self._rotate()
            assert self._descriptor is not None
            if os.write(self._descriptor, data) == len(data):
                self._size += len(data)
                self._written = self._next + lines
            else:
                os.ftruncate(self._descriptor, self._size)
        self._next += lines

    def _rotate(self) -> None:
        descriptor = os.open(_segment(self._folder, self._source, self._next), APPEND | os.O_TRUNC, 0o600)
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._size = descriptor, 0
        if self._next not in self._segments:
            self._segments.append(self._next)
        # The first segment stays: it says how the job began.
        with contextlib.suppress(OSError):
            while len(self._segments) > SEGMENTS:
                os.remove(_segment(self._folder, self._source, self._segments[1]))
                del self._segments[1]


class LogReader:
    def __init__(self, folder: str, source: str, cursor: int) -> None:
        self._folder, self._source = folder, source
        self.cursor = cursor
        self._first, self._offset = -1, 0

    def records(self, segments: list[int]) -> Iterator[Record]:
        """Everything from the cursor on. A record with lines and no body stands for dropped lines."""
        start = max((first for first in segments if first <= self.cursor), default=0)
        for first in segments:
            if first < max(start, self._first):
                continue
            if first != self._first:
                self._first, self._offset = first, 0
            with contextlib.suppress(FileNotFoundError):
                path = _segment(self._folder, self._source, first)
                if os.path.getsize(path) > self._offset:
                    yield from self._read(path)

    def _read(self, path: str) -> Iterator[Record]:
        with open(path, "rb") as file:
            file.seek(self._offset)
            while record := _next_record(file, self.cursor):
                if record.first > self.cursor:
                    gap = Record(self.cursor, record.first - self.cursor, record.time, b"")
                    self.cursor = record.first
                    yield gap
                self._offset = file.tell()
                if record.end > self.cursor:
                    seen = self.cursor - record.first
                    rest = Record(self.cursor, record.lines - seen, record.time, record.body.split(b"\n", seen)[-1])
                    self.cursor = record.end
                    yield rest

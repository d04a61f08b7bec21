"""Reading a run's logs, a batch a call."""

import heapq
import os
import time
from collections.abc import Iterator
from typing import NamedTuple, Optional

from launcher.contract.history import View
from launcher.host.agent.session import Session
from launcher.host.runs.logfiles import LogReader, Record, last_record, segments_in
from launcher.host.runs.rundir import JobDir, RunDir
from launcher.host.runs.views import view_of

BATCH_BYTES = 2**19
WAIT = 0.5
LONGEST_PAUSE = 0.1  # between two looks at a run that has long been quiet


class Chunk(NamedTuple):
    """Lines that one process wrote at one time."""

    source: str
    first: int  # the number of its first line
    lines: int
    time: float
    body: bytes  # empty if the lines were dropped


class Batch(NamedTuple):
    chunks: list[Chunk]
    more: bool  # further chunks are ready now
    view: Optional[View] = None  # the run's state, if it has changed


class _Reading:
    def __init__(self, job: JobDir, run: RunDir, cursors: dict[str, int], only: Optional[str]) -> None:
        self._job, self._run, self._cursors, self._only = job, run, cursors, only
        self._readers: dict[str, LogReader] = {}
        self._pass: Optional[Iterator[tuple[str, Record]]] = None
        self._state: Optional[tuple[bool, int]] = None
        self._view: Optional[View] = None
        self._last_news = time.monotonic()

    def batch(self, wait: float, pause: float) -> Batch:
        deadline = time.monotonic() + wait
        while True:
            if self._pass is None:
                self._begin_pass()
            chunks, size = [], 0
            assert self._pass
            for source, record in self._pass:
                chunks.append(Chunk(source, record.first, record.lines, record.time, record.body))
                size += len(record.body) + 50
                if size >= BATCH_BYTES:
                    return Batch(chunks, more=True)
            # A view goes out only after the lines that were written before it was taken.
            self._pass, view, self._view = None, self._view, None
            now = time.monotonic()
            if chunks or view:
                self._last_news = now
            if chunks or view or now >= deadline:
                return Batch(chunks, more=False, view=view)
            time.sleep(max(pause, min((now - self._last_news) / 100, LONGEST_PAUSE)))

    def _begin_pass(self) -> None:
        run = self._run
        state = (self._job.active(run), os.path.getsize(run.journal) if os.path.exists(run.journal) else 0)
        # The trials of a sweep whose supervisor was killed end without a word in its journal.
        if state != self._state or (not state[0] and os.path.isdir(run.file("trials"))):
            self._state, self._view = state, view_of(self._job, run)
        streams = [self._stream(*item) for item in segments_in(run.logs).items() if self._only in (None, item[0])]
        self._pass = heapq.merge(*streams, key=lambda item: item[1].time)

    def _stream(self, source: str, segments: list[int]) -> Iterator[tuple[str, Record]]:
        if source not in self._readers:
            self._readers[source] = LogReader(self._run.logs, source, self._cursors.get(source, 0))
        for record in self._readers[source].records(segments):
            yield source, record


def tail(session: Session, job: str, host: str, run: str, lines: int) -> dict[str, int]:
    """Returns the cursors that stand this many lines before the end of each log."""
    folder = session.job(job, host).run(run).logs
    lasts = {source: last_record(folder, source, segments) for source, segments in segments_in(folder).items()}
    return {source: max(0, last.end - lines) for source, last in lasts.items() if last}


def read(
    session: Session,
    reader: str,
    job: str,
    host: str,
    run: str,
    cursors: dict[str, int],
    only: Optional[str],
    pause: Optional[float],
) -> Batch:
    """Returns the next chunks, in time order. With `pause`, look that often for a while if there are none yet.

    `cursors` counts only the first time that this agent hears of `reader`.
    """
    folder = session.job(job, host)
    reading = session.keep(f"logs {reader}", lambda: _Reading(folder, folder.run(run), cursors, only))
    return reading.batch(WAIT if pause else 0, pause or 0)

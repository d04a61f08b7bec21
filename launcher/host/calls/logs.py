"""Reading a run's logs, a batch a call."""

from __future__ import annotations

import heapq
import os
import time
from collections.abc import Iterator
from typing import Any

from launcher.host.logfiles import LogReader, Record, last_record, segments_in
from launcher.host.rundir import JobDir, RunDir
from launcher.host.session import Reply, Session
from launcher.host.views import view_of

BATCH_BYTES = 2**19
WAIT = 0.5


class _Reading:
    def __init__(self, job: JobDir, run: RunDir, cursors: dict[str, int], only: str | None) -> None:
        self._job, self._run, self._cursors, self._only = job, run, cursors, only
        self._readers: dict[str, LogReader] = {}
        self._pass: Iterator[tuple[str, Record]] | None = None
        self._state: tuple[bool, int] | None = None
        self._view: Any = None

    def batch(self, wait: float, pause: float) -> Reply:
        deadline = time.monotonic() + wait
        while True:
            if self._pass is None:
                self._begin_pass()
            records, bodies, size = [], [], 0
            assert self._pass
            for source, record in self._pass:
                records.append((source, record.first, record.lines, record.time, len(record.body)))
                bodies.append(record.body)
                size += len(record.body) + 50
                if size >= BATCH_BYTES:
                    return Reply({"records": records, "more": True}, b"".join(bodies))
            # A view goes out only after the lines that were written before it was taken.
            self._pass, view, self._view = None, self._view, None
            if records or view or time.monotonic() >= deadline:
                return Reply({"records": records, "more": False, "view": view}, b"".join(bodies))
            time.sleep(pause)

    def _begin_pass(self) -> None:
        run = self._run
        state = (self._job.active(run), os.path.getsize(run.journal) if os.path.exists(run.journal) else 0)
        if state != self._state:
            self._state, self._view = state, view_of(self._job, run)
        streams = [self._stream(*item) for item in segments_in(run.logs).items() if self._only in (None, item[0])]
        self._pass = heapq.merge(*streams, key=lambda item: item[1].time)

    def _stream(self, source: str, segments: list[int]) -> Iterator[tuple[str, Record]]:
        if source not in self._readers:
            self._readers[source] = LogReader(self._run.logs, source, self._cursors.get(source, 0))
        for record in self._readers[source].records(segments):
            yield source, record


def tail(session: Session, job: str, host: str, run: str, lines: int) -> dict[str, int]:
    """The cursors that stand this many lines before the end of each log."""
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
    only: str | None,
    pause: float | None,
) -> Reply:
    """The next records, in time order. With `pause`, look that often for a while if there are none yet.

    `cursors` counts only the first time that this agent hears of `reader`.
    """
    folder = session.job(job, host)
    reading = session.keep(f"logs {reader}", lambda: _Reading(folder, folder.run(run), cursors, only))
    return reading.batch(WAIT if pause else 0, pause or 0)

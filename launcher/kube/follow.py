"""Following a job to its end: its lines, and a fresh snapshot every few seconds."""

import contextlib
import queue
import time
from collections.abc import Callable, Generator, Iterator

from launcher.contract import wording
from launcher.contract.errors import Finding, Unreachable
from launcher.kube.kubectl import Kubectl
from launcher.kube.logs import Line, Streams
from launcher.kube.snapshot import Pod, Snapshot, take_snapshot

OUTAGE_LIMIT = 600.0
_LAST_LINES_WAIT = 15.0

Update = list[Line] | Finding | Snapshot


def follow(
    kubectl: Kubectl, first: Snapshot, streams: Streams, wanted: Callable[[Pod], bool] = lambda pod: True
) -> Generator[Update, None, None]:
    """Yield lines, warnings and snapshots until the job ends or is deleted. If deleted, the last has no `end`."""
    snapshot: Snapshot | None = first
    began = time.monotonic()
    with contextlib.closing(streams):
        unread, streams.unread = streams.unread, []
        yield from filter(None, unread)
        while snapshot and snapshot.uid == first.uid:
            yield snapshot
            streams.attach(snapshot, filter(wanted, snapshot.pods))
            if snapshot.end:
                # A stream that was open when its pod ended is followed by one that reads what it may have missed.
                for _ in range(3):
                    yield from _drain(streams)
                    streams.attach(snapshot, (pod for pod in snapshot.pods if pod.ended and wanted(pod)))
                break
            steady = time.monotonic() > began + 30 and not streams.idle
            yield from _arrivals(streams, 5.0 if steady else 1.0)
            snapshot = yield from _look_again(kubectl, first.settings.name)
        yield from _drain(streams)


def _arrivals(streams: Streams, seconds: float) -> Iterator[Update]:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(queue.Empty):
            if arrival := streams.arrivals.get(timeout=left):
                yield arrival
            else:  # a pod has probably ended
                deadline = min(deadline, time.monotonic() + 0.5)


def _drain(streams: Streams) -> Iterator[Update]:
    deadline = time.monotonic() + _LAST_LINES_WAIT
    while not streams.idle and time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            if arrival := streams.arrivals.get(timeout=0.05):
                yield arrival
                deadline = time.monotonic() + _LAST_LINES_WAIT


def _look_again(kubectl: Kubectl, name: str) -> Generator[Update, None, Snapshot | None]:
    deadline = None
    while True:
        try:
            return take_snapshot(kubectl, name)
        except Unreachable as error:
            if deadline is None:
                deadline = time.monotonic() + OUTAGE_LIMIT
                remedy = f"the job goes on; ddpctl keeps trying for {wording.duration(OUTAGE_LIMIT)}"
                yield Finding(error.findings[0].message, remedy, severity="warning")
            elif time.monotonic() > deadline:
                raise
            time.sleep(2)

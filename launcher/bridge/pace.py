"""Finding the rank that keeps the others waiting: it is the one that waits least itself."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence

from .mesh import Mesh
from .notes import Notes

INTERVAL = 2.0
READINGS = 16  # which span half a minute
SHORTEST_SPAN = 5.0
NOTABLE_SHARE = 0.2


def straggler(waited: Sequence[float], span: float) -> tuple[int, float] | None:
    """Given each rank's seconds of waiting within a span, find the straggler and the seconds that it cost."""
    least, *others = sorted(range(len(waited)), key=waited.__getitem__)
    if not others or span < SHORTEST_SPAN:
        return None
    cost = min(waited[others[len(others) // 2]] - waited[least], span)
    return (least, cost) if cost >= NOTABLE_SHARE * span else None


def watch_pace(mesh: Mesh, notes: Notes) -> None:
    readings: collections.deque[tuple[float, list[float]]] = collections.deque(maxlen=READINGS)
    while not mesh.ended.wait(INTERVAL):
        others = [mesh.beats.get(rank, {}).get("waited", 0.0) for rank in range(1, len(mesh.layout.hosts))]
        readings.append((time.monotonic(), [mesh.waited(), *others]))
        (began, first), (now, last) = readings[0], readings[-1]
        line = None
        if found := straggler([after - before for before, after in zip(first, last)], now - began):
            line = f"{mesh.layout.name(found[0])} kept the others waiting for {found[1]:.0f} s"
            line += f" of the last {now - began:.0f} s"
        notes.put("pace", line)

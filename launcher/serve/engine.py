"""Rank 0's loop: it owns the scheduler, runs the first stage, and hears from everyone through one queue."""

import queue
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from launcher.serve.ring import Ring, StageLost
from launcher.serve.scheduler import Output, Request, Scheduler
from launcher.serve.stage import Stage
from launcher.serve.step import Report, Row, Sampling, Step


class _Cancel(NamedTuple):
    request: int


class Engine:
    """`run` takes one thread; the other methods and the attributes are for any thread."""

    def __init__(self, scheduler: Scheduler, stage: Stage, ring: Ring | None) -> None:
        self.scheduler = scheduler
        self.reports: list[Report] = []
        self.steps = 0
        self._stage = stage
        self._inbox: queue.SimpleQueue[Request | _Cancel | Step | StageLost] = queue.SimpleQueue()
        self._forward = ring.send if ring else self._inbox.put
        if ring:
            ring.listen(self._inbox.put)

    def warm_up(self) -> None:
        """Sends a prompt and a token all the way round, so that a server that cannot answer never looks healthy."""
        for step in (Step([Row(0, 0, [0, 0], Sampling())]), Step([Row(0, 2, [0], Sampling())]), Step([], release=[0])):
            self._forward(self._stage.run(step))
            returned = self._inbox.get()
            if isinstance(returned, StageLost):
                raise returned
            assert isinstance(returned, Step)
            self.reports = returned.reports

    def submit(self, request: Request) -> None:
        self._inbox.put(request)

    def cancel(self, request: int) -> None:
        self._inbox.put(_Cancel(request))

    def run(self, deliver: Callable[[list[Output]], None]) -> NoReturn:
        while True:
            step = self.scheduler.next_step() if self._inbox.empty() else None
            if step:
                self._forward(self._stage.run(step))
                continue
            # Never a bare get(): on Windows it would not notice a signal.
            try:
                self._handle(self._inbox.get(timeout=1), deliver)
            except queue.Empty:
                continue

    def _handle(self, event: Request | _Cancel | Step | StageLost, deliver: Callable[[list[Output]], None]) -> None:
        if isinstance(event, StageLost):
            raise event
        if isinstance(event, Request):
            self.scheduler.add(event)
        elif isinstance(event, _Cancel):
            self.scheduler.cancel(event.request)
        else:
            self.reports = event.reports
            self.steps += 1
            deliver(self.scheduler.complete(event))


def relay(stage: Stage, ring: Ring) -> NoReturn:
    """The loop of every other rank."""
    inbox: queue.SimpleQueue[Step | StageLost] = queue.SimpleQueue()
    ring.listen(inbox.put)
    while True:
        event = inbox.get()
        if isinstance(event, StageLost):
            raise event
        ring.send(stage.run(event))

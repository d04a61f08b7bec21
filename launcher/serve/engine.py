"""Rank 0's loop: it owns the scheduler, runs the first stage, and takes all its events from one queue."""

import queue
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from launcher.serve.limits import Limits
from launcher.serve.link import Link, StageLost
from launcher.serve.request import GenerationRequest, Output, Sampling, StageReport
from launcher.serve.scheduler import Scheduler
from launcher.serve.stage import Stage
from launcher.serve.step import Abilities, Admission, Row, Step

StageMaker = Callable[[Callable[[Step], None]], Stage]  # from the function that sends a notice


class _Cancel(NamedTuple):
    request: int


_Event = GenerationRequest | _Cancel | Step | StageLost


class Engine:
    """Runs the scheduler and the first stage. `run` blocks one thread, and any thread may use the other members."""

    def __init__(
        self,
        make_stage: StageMaker,
        link: Link | None,
        choose_limits: Callable[[list[Abilities]], Limits],
        end_tokens: frozenset[int],
    ) -> None:
        """Sets up every stage's pool, and warms up, so that a server that cannot answer never looks healthy."""
        self.reports: list[StageReport] = []
        self.steps = 0
        self._inbox: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._forward: Callable[[Step], None] = link.send if link else self._inbox.put
        self._stage = make_stage(self._forward)
        if link:
            link.listen(self._inbox.put)
        self.limits = choose_limits(self._round_trip(Step([], abilities=[])).abilities or [])
        self.scheduler = Scheduler(self.limits, end_tokens)
        self._round_trip(Step([], layout=self.limits.layout))
        self._round_trip(Step([Row(0, 0, [0, 0], 1, [0])], admit=[Admission(0, Sampling(1, 0.9), 2, [])]))
        self._round_trip(Step([Row(0, 2, [0], 1, [0])]))
        self.reports = self._round_trip(Step([], release=[0])).reports

    def submit(self, request: GenerationRequest) -> None:
        self._inbox.put(request)

    def cancel(self, request: int) -> None:
        self._inbox.put(_Cancel(request))

    def run(self, deliver: Callable[[list[Output]], None]) -> NoReturn:
        while True:
            self.advance(deliver)

    def advance(self, deliver: Callable[[list[Output]], None]) -> None:
        """Starts a step or handles an event."""
        step = self.scheduler.next_step() if self._inbox.empty() else None
        if step:
            return self._forward(self._stage.run(step))
        # Never a bare get(): on Windows it would not notice a signal.
        try:
            self._handle(self._inbox.get(timeout=1), deliver)
        except queue.Empty:
            return

    def _round_trip(self, step: Step) -> Step:
        self._forward(self._stage.run(step))
        returned = self._inbox.get()
        if isinstance(returned, StageLost):
            raise returned
        assert isinstance(returned, Step)
        return returned

    def _handle(self, event: _Event, deliver: Callable[[list[Output]], None]) -> None:
        if isinstance(event, StageLost):
            raise event
        if isinstance(event, GenerationRequest):
            self.scheduler.add(event)
        elif isinstance(event, _Cancel):
            self.scheduler.cancel(event.request)
        else:
            if event.notice is None:
                self.reports = event.reports
                self.steps += 1
            deliver(self.scheduler.complete(event))


def relay(make_stage: StageMaker, link: Link) -> NoReturn:
    """Runs a stage on every rank but the first: receives a step, computes it and sends it on."""
    inbox: queue.SimpleQueue[Step | StageLost] = queue.SimpleQueue()
    stage = make_stage(link.send)
    link.listen(inbox.put)
    while True:
        event = inbox.get()
        if isinstance(event, StageLost):
            raise event
        link.send(stage.run(event))

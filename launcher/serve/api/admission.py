"""Admits requests to the engine, and passes each its outputs on the event loop."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from launcher.serve.api.completion import Completion
from launcher.serve.api.errors import ApiError
from launcher.serve.engine import Engine
from launcher.serve.request import Output

Outputs = asyncio.Queue[Output | ApiError]


class AdmissionQueue:
    """Holds the open sequences, up to `capacity`. Use it only from the event loop's thread."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.failure: ApiError | None = None
        self._engine = engine
        self._capacity = capacity
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Outputs, int]] = {}

    @contextlib.contextmanager
    def request(self, completion: Completion) -> Iterator[Outputs]:
        """Submits a sequence for each choice, and yields their outputs, in which `request` is the choice's index.

        Leaving the block frees their slots and their caches.
        """
        if self.failure:
            raise ApiError(self.failure.status, str(self.failure), code=self.failure.code)
        sequences = completion.sequences()
        if len(sequences) > self._capacity:
            problem = f"the request has {len(sequences)} choices, and the server holds at most {self._capacity}"
            raise ApiError(400, problem, "n")
        if len(self._open) + len(sequences) > self._capacity:
            problem = f"the queue is full, with {len(self._open)} open requests; try again"
            raise ApiError(429, problem, code="queue_full")
        outputs: Outputs = asyncio.Queue()
        numbers = [next(self._numbers) for _ in sequences]
        for number, sequence in zip(numbers, sequences, strict=True):
            self._open[number] = (outputs, sequence.number)
            self._engine.submit(sequence._replace(number=number))
        try:
            yield outputs
        finally:
            for number in numbers:
                self._release(number)

    def end_choice(self, outputs: Outputs, index: int) -> None:
        """Frees one choice's slot while the others go on."""
        for number in [number for number, owner in self._open.items() if owner == (outputs, index)]:
            self._release(number)

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.request in self._open:
                queue, index = self._open[output.request]
                queue.put_nowait(output._replace(request=index))

    def close(self, reason: str) -> None:
        self.failure = ApiError(503, reason, code="server_stopping")
        for outputs, _ in self._open.values():
            outputs.put_nowait(self.failure)

    def _release(self, number: int) -> None:
        if self._open.pop(number, None):
            self._engine.cancel(number)

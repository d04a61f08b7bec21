"""The open requests: the meeting point of the event loop and the engine's thread."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from launcher.serve.api.errors import ApiError
from launcher.serve.api.parameters import Completion
from launcher.serve.engine import Engine
from launcher.serve.scheduler import Output, Request

Outputs = asyncio.Queue[Output | ApiError]


class Desk:
    """Only for the event loop's thread."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.failure: ApiError | None = None
        self._engine = engine
        self._capacity = capacity
        self._numbers = itertools.count()
        self._open: dict[int, Outputs] = {}

    @contextlib.contextmanager
    def request(self, completion: Completion) -> Iterator[Outputs]:
        """Leaving the block, for whatever reason, frees the request's slot and its caches."""
        if self.failure:
            raise ApiError(self.failure.status, str(self.failure), code=self.failure.code)
        if len(self._open) >= self._capacity:
            raise ApiError(429, f"the queue is full, with {self._capacity} open requests; try again", code="queue_full")
        number = next(self._numbers)
        self._open[number] = asyncio.Queue()
        self._engine.submit(Request(number, completion.prompt, completion.max_tokens, completion.sampling))
        try:
            yield self._open[number]
        finally:
            del self._open[number]
            self._engine.cancel(number)

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.request in self._open:
                self._open[output.request].put_nowait(output)

    def close(self, reason: str) -> None:
        self.failure = ApiError(503, reason, code="server_stopping")
        for outputs in self._open.values():
            outputs.put_nowait(self.failure)

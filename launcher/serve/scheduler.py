"""Continuous batching: which tokens go into the next step. No I/O and no clock."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from launcher.serve.sampling import NOT_A_NUMBER
from launcher.serve.step import Row, Sampling, Step

# Prompts enter in pieces, so that a long one fills all stages at once and does not stall other answers.
# A piece's bounds never depend on other requests: that would change how its sums are rounded.
PIECE = 128


class Request(NamedTuple):
    number: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()


class Output(NamedTuple):
    request: int
    token: int
    finish: str | None  # "stop" (the token ends the text and is no part of it), "length" or "error"


@dataclass
class _Sequence:
    request: Request
    tokens: list[int]
    sent: int = 0  # how many of the tokens have entered the pipeline

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent


class Scheduler:
    """A request's prompt and `max_tokens` together must not exceed `cache_tokens`."""

    def __init__(self, *, stages: int, max_batch: int, cache_tokens: int, end_tokens: frozenset[int]) -> None:
        self._stages = stages
        self._max_batch = max_batch
        self._cache_tokens = cache_tokens
        self._end_tokens = end_tokens
        self._waiting: deque[_Sequence] = deque()
        # By the number of their caches, oldest first. An evicted sequence returns under a new number,
        # so that what is still in flight for it is ignored.
        self._running: dict[int, _Sequence] = {}
        self._admitted = 0
        self._release: list[int] = []
        self._in_flight = 0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(_Sequence(request, list(request.prompt)))

    def cancel(self, request: int) -> None:
        self._waiting = deque(sequence for sequence in self._waiting if sequence.request.number != request)
        for number, sequence in list(self._running.items()):
            if sequence.request.number == request:
                self._drop(number)

    def next_step(self) -> Step | None:
        if self._in_flight >= self._stages:
            return None
        self._fit_cache()
        rows = self._rows()
        if not rows and not self._release:
            return None
        step, self._release = Step(rows, self._release), []
        self._in_flight += 1
        return step

    def complete(self, step: Step) -> list[Output]:
        self._in_flight -= 1
        outputs = []
        for row, token in zip((row for row in step.rows if row.sampling), step.chosen, strict=True):
            sequence = self._running.get(row.sequence)
            if sequence is None:
                continue
            sequence.tokens.append(token)
            finish = self._finish(sequence)
            if finish:
                self._drop(row.sequence)
            outputs.append(Output(sequence.request.number, token, finish))
        return outputs

    def _finish(self, sequence: _Sequence) -> str | None:
        if sequence.tokens[-1] == NOT_A_NUMBER:
            return "error"
        if sequence.tokens[-1] in self._end_tokens:
            return "stop"
        return "length" if len(sequence.tokens) - len(sequence.request.prompt) >= sequence.request.max_tokens else None

    def _fit_cache(self) -> None:
        """Most answers end long before `max_tokens`, so none has room reserved: the youngest starts over."""
        used = sum(len(sequence.tokens) for sequence in self._running.values())
        while used > self._cache_tokens:
            evicted = self._drop(next(reversed(self._running)))
            used -= len(evicted.tokens)
            self._waiting.appendleft(_Sequence(evicted.request, evicted.tokens))
        while self._waiting and len(self._running) < self._max_batch:
            used += len(self._waiting[0].tokens)
            if self._running and used > 0.9 * self._cache_tokens:  # leaves the running ones room to grow
                break
            self._admitted += 1
            self._running[self._admitted] = self._waiting.popleft()

    def _rows(self) -> list[Row]:
        # Equal shares, one per stage, keep every stage busy.
        share = math.ceil(len(self._running) / self._stages)
        answering = [number for number, sequence in self._running.items() if sequence.unsent == 1]
        reading = [number for number, sequence in self._running.items() if sequence.unsent > 1]
        rows = [self._take(number) for number in answering[:share]]
        room = PIECE
        for number in reading:
            if room <= 0:
                break
            rows.append(self._take(number))
            room -= len(rows[-1].tokens)
        return rows

    def _take(self, number: int) -> Row:
        sequence = self._running[number]
        position = sequence.sent
        tokens = sequence.tokens[position : position + PIECE]
        sequence.sent += len(tokens)
        return Row(number, position, tokens, None if sequence.unsent else sequence.request.sampling)

    def _drop(self, number: int) -> _Sequence:
        self._release.append(number)
        return self._running.pop(number)

"""Continuous batching: which tokens go into the next step. No I/O and no clock."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.serve.blocks import NO_PREFIX, Block, BlockPool
from launcher.serve.limits import Limits
from launcher.serve.request import FinishReason, GenerationRequest, Logprobs, Output
from launcher.serve.speculation import MOST_DRAFTS, Drafter
from launcher.serve.step import Admission, Choice, Row, Step

_SCORING_CHUNK = 128  # each of these tokens needs a line of logits


@dataclass(eq=False)
class _Sequence:
    request: GenerationRequest
    tokens: list[int]
    sent: int = 0  # how many of the tokens have entered the pipeline, or were cached already
    cached: int = 0
    table: list[Block] = field(default_factory=list)
    turn: int = 0  # the lowest is prefilled next
    compiling: bool = False
    scores: list[Logprobs] = field(default_factory=list)
    drafter: Drafter = field(default_factory=Drafter)

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scoring(self) -> bool:
        return self.request.sampling.prompt_logprobs and not self.answered


class Scheduler:
    """Batches requests into steps. A prompt and its `max_tokens` together must not exceed the limits' context."""

    def __init__(self, limits: Limits, end_tokens: frozenset[int]) -> None:
        self._limits = limits
        self._end_tokens = end_tokens
        self._pool = BlockPool(limits.layout, limits.keep_tokens)
        self._waiting: deque[_Sequence] = deque()
        # Oldest first. An evicted sequence returns under a new number, so that what is in flight for it is ignored.
        self._running: dict[int, _Sequence] = {}
        self._numbers = itertools.count(1)
        self._turns = itertools.count()
        self._next = Step([])
        self._in_flight = 0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def add(self, request: GenerationRequest) -> None:
        self._waiting.append(_Sequence(request, list(request.prompt)))

    def cancel(self, request: int) -> None:
        self._waiting = deque(sequence for sequence in self._waiting if sequence.request.number != request)
        for number, sequence in list(self._running.items()):
            if sequence.request.number == request:
                self._drop(number)

    def next_step(self) -> Step | None:
        if self._in_flight >= self._limits.stages:
            return None
        self._make_room()
        self._admit()
        step = self._next
        step.rows = [*self._decode_rows(), *self._prefill_rows()]
        if not (step.rows or step.release or step.admit):
            return None
        for row in step.rows:
            self._record(self._running[row.sequence])
        self._next = Step([])
        self._in_flight += 1
        return step

    def complete(self, step: Step) -> list[Output]:
        outputs = [
            Output(self._drop(number).request.number, None, "error", failure=failure)
            for number, failure in step.failed
            if number in self._running
        ]
        if step.notice is None:
            self._in_flight -= 1
        elif step.notice in self._running:
            self._running[step.notice].compiling = False
        chosen = iter(step.chosen)
        for row in step.rows:
            own = list(itertools.islice(chosen, row.logits))
            if row.sequence in self._running:
                outputs += self._accept(row, own)
        return outputs

    def _make_room(self) -> None:
        """Gives each sequence a block for its next token, and evicts the youngest sequences if there is none."""
        # Most answers end long before `max_tokens`, so no room is reserved for them.
        for number, sequence in list(self._running.items()):
            while number in self._running and not self._pool.grow(sequence.table, len(sequence.tokens)):
                evicted = self._drop(next(reversed(self._running)))
                self._waiting.appendleft(_Sequence(evicted.request, evicted.tokens, cached=evicted.cached))

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            if len(self._running) >= self._limits.max_batch:
                break
            reuses = self._limits.keep_tokens > 0 and not sequence.scoring
            if reuses and self._same_prompt_is_being_read(sequence):
                continue
            # The last token always runs, because its logits are not cached.
            prefix = self._pool.find(sequence.tokens[:-1]) if reuses else NO_PREFIX
            room_to_grow = self._limits.layout.blocks // 10 if self._running else 0
            if self._pool.cost(prefix, len(sequence.tokens)) + room_to_grow > self._pool.available:
                break
            sequence.table, copies = self._pool.open(prefix)
            self._pool.grow(sequence.table, len(sequence.tokens))
            self._next.copies += copies
            self._start(sequence, prefix.length)

    def _same_prompt_is_being_read(self, sequence: _Sequence) -> bool:
        """Whether a wait for another request puts the whole prompt into the prefix cache, as with `n` above 1."""
        return any(
            other.unsent > 1 and not other.compiling and other.tokens == sequence.tokens
            for other in self._running.values()
        )

    def _start(self, sequence: _Sequence, cached: int) -> None:
        number, request = next(self._numbers), sequence.request
        self._waiting.remove(sequence)
        self._running[number] = sequence
        sequence.sent, sequence.turn = cached, next(self._turns)
        sequence.cached = sequence.cached if sequence.answered else cached
        sequence.compiling = request.sampling.grammar is not None
        tokens = list(sequence.tokens) if request.sampling.stateful or sequence.scoring else []
        self._next.admit.append(Admission(number, request.sampling, len(request.prompt), tokens))

    def _decode_rows(self) -> list[Row]:
        # Equal shares, one per stage, keep every stage busy.
        share = math.ceil(len(self._running) / self._limits.stages)
        ready = [number for number, one in self._running.items() if one.unsent == 1 and not one.compiling]
        return [self._take(number, self._draft(self._running[number])) for number in ready[:share]]

    def _draft(self, sequence: _Sequence) -> list[int]:
        if not self._limits.speculate or sequence.request.sampling.stateful or not sequence.answered:
            return []
        # With many requests the stages are busy anyway, and a wrong guess would take time from the others.
        most = min(MOST_DRAFTS // len(self._running), sequence.request.max_tokens - sequence.answered) - 1
        draft = sequence.drafter.draft(sequence.tokens, most)
        return draft if self._pool.grow(sequence.table, len(sequence.tokens) + len(draft)) else []

    def _prefill_rows(self) -> list[Row]:
        """Takes a chunk of each prompt in turn, so that a long one fills all stages and starves no short one."""
        ready = [number for number, one in self._running.items() if one.unsent > 1 and not one.compiling]
        rows: list[Row] = []
        for number in sorted(ready, key=lambda number: self._running[number].turn):
            if sum(len(row.tokens) for row in rows) >= self._limits.chunk:
                break
            self._running[number].turn = next(self._turns)
            rows.append(self._take(number, []))
        return rows

    def _take(self, number: int, draft: list[int]) -> Row:
        # A chunk is never cut to fit beside other requests: that would change how its sums are rounded.
        sequence = self._running[number]
        position, chunk = (
            sequence.sent,
            min(_SCORING_CHUNK, self._limits.chunk) if sequence.scoring else self._limits.chunk,
        )
        tokens = sequence.tokens[position : position + chunk]
        sequence.sent += len(tokens)
        logits = len(tokens) if sequence.scoring else 0 if sequence.unsent else 1 + len(draft)
        return Row(number, position, tokens + draft, logits, [block.number for block in sequence.table])

    def _accept(self, row: Row, chosen: Sequence[Choice]) -> list[Output]:
        sequence, outputs = self._running[row.sequence], []
        request = sequence.request
        # Each choice is for the token after one of the row's last tokens, and must match the next of them to go on.
        for index, choice in enumerate(chosen, len(row.tokens) - row.logits + 1):
            if row.position + index < len(request.prompt):
                assert choice.logprobs
                sequence.scores.append(choice.logprobs)
                continue
            scores, sequence.scores = tuple(sequence.scores), []
            sequence.tokens.append(choice.token)
            finish = self._finish(sequence)
            token, logprobs = choice if request.max_tokens else (None, None)
            outputs.append(Output(request.number, token, finish, logprobs, scores, sequence.cached))
            if finish:
                self._record(sequence)
                self._drop(row.sequence)
            if finish or row.tokens[index : index + 1] != [choice.token]:
                break
            sequence.sent += 1
        return outputs

    def _finish(self, sequence: _Sequence) -> FinishReason | None:
        if sequence.request.max_tokens and sequence.tokens[-1] in self._end_tokens:
            return "stop"
        return "length" if sequence.answered >= sequence.request.max_tokens else None

    def _record(self, sequence: _Sequence) -> None:
        self._pool.record(sequence.table, sequence.tokens, sequence.sent)

    def _drop(self, number: int) -> _Sequence:
        self._next.release.append(number)
        self._pool.close(self._running[number].table)
        return self._running.pop(number)

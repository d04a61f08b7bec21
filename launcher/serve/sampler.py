"""The last stage's memory of each sequence: its settings, its tokens and its place in its grammar."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from launcher.serve.grammar import GrammarError, Grammars, Matcher
from launcher.serve.request import Failure, Sampling
from launcher.serve.sampling import NOT_A_NUMBER, Line, choose
from launcher.serve.step import Admission, Choice, Row, Step

_OVERFLOW = Failure("overflow", "the model's output is not a number; try another dtype")


@dataclass
class _Sequence:
    sampling: Sampling
    prompt: list[int]
    answer: list[int]
    matcher: Matcher | None = None


class Sampler:
    def __init__(self, grammars: Grammars, notify: Callable[[Step], None]) -> None:
        """`notify` sends a notice to the scheduler, and is called from other threads."""
        self._grammars = grammars
        self._notify = notify
        self._sequences: dict[int, _Sequence] = {}
        self._compilers = ThreadPoolExecutor(4, "grammar")

    def admit(self, admission: Admission) -> None:
        number, sampling, length, tokens = admission
        self._sequences[number] = _Sequence(sampling, tokens[:length], tokens[length:])
        if sampling.grammar is not None:
            self._compilers.submit(self._compile, number, sampling.grammar)

    def release(self, number: int) -> None:
        self._sequences.pop(number, None)

    def sample(self, rows: Sequence[Row], logits: Any) -> tuple[list[Choice], list[tuple[int, Failure]]]:
        """Returns a choice for each line of logits, and the sequences that have failed."""
        failed: dict[int, Failure] = {}
        places = [(row.sequence, row.end - back) for row in rows for back in range(row.logits)[::-1]]
        lines = [self._line(number, position, failed) for number, position in places]
        chosen = choose(logits, lines) if lines else []
        for (number, _), line, choice in zip(places, lines, chosen, strict=True):
            sequence = self._sequences[number]
            if choice.token == NOT_A_NUMBER:
                failed.setdefault(number, _OVERFLOW)
            elif line.known is None and sequence.sampling.stateful:
                sequence.answer.append(choice.token)
                if sequence.matcher:
                    sequence.matcher.advance([choice.token])
        return chosen, list(failed.items())

    def _line(self, number: int, position: int, failed: dict[int, Failure]) -> Line:
        sequence = self._sequences[number]
        if position < len(sequence.prompt):
            return Line(sequence.sampling, position, sequence.prompt[position])
        try:
            barred = sequence.matcher.barred() if sequence.matcher else None
        except GrammarError as error:
            failed[number], barred = _grammar_failure(error), None
        return Line(sequence.sampling, position, None, sequence.prompt, sequence.answer, barred)

    def _compile(self, number: int, grammar: str) -> None:
        sequence = self._sequences.get(number)
        if sequence is None:
            return
        try:
            sequence.matcher = self._grammars.compile(grammar, sequence.answer)
        except BaseException as error:  # a panic in llguidance is no Exception, and the request must still end
            self._notify(Step([], failed=[(number, _grammar_failure(error))], notice=number))
        else:
            self._notify(Step([], notice=number))


def _grammar_failure(error: BaseException) -> Failure:
    return Failure("grammar", f"the grammar cannot be enforced: {error}")

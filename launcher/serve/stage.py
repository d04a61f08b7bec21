"""One rank's share of a step."""

import time

from launcher.serve.adapters import Adapter
from launcher.serve.sampling import choose
from launcher.serve.step import Report, Step


class Stage:
    def __init__(self, adapter: Adapter, *, last: bool) -> None:
        self._adapter = adapter
        self._last = last
        self._tokens = 0
        self._busy = 0.0

    def run(self, step: Step) -> Step:
        began = time.perf_counter()
        for sequence in step.release:
            self._adapter.release(sequence)
        output = self._adapter.run(step.rows, step.hidden) if step.rows else None
        chosen = []
        if self._last and output is not None:
            asking = [(row.sampling, row.position + len(row.tokens)) for row in step.rows if row.sampling]
            chosen = [choose(logits, *how) for logits, how in zip(output, asking, strict=True)]
        self._tokens += sum(len(row.tokens) for row in step.rows)
        self._busy += time.perf_counter() - began
        report = Report(self._tokens, self._busy, self._adapter.sequences)
        return Step(step.rows, step.release, None if self._last else output, chosen, [*step.reports, report])

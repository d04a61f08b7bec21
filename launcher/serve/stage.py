"""One rank's share of a step."""

import time
from dataclasses import replace

from launcher.serve.adapters import Adapter
from launcher.serve.request import StageReport
from launcher.serve.sampler import Sampler
from launcher.serve.step import Step


class Stage:
    def __init__(self, adapter: Adapter, report: StageReport, sampler: Sampler | None) -> None:
        """Only the last stage has a sampler."""
        self._adapter = adapter
        self._report = report
        self._sampler = sampler
        self._sequences: set[int] = set()

    def run(self, step: Step) -> Step:
        if step.abilities is not None:
            return Step([], abilities=[*step.abilities, self._adapter.abilities])
        if step.layout:
            self._adapter.reserve(step.layout)
            return step
        began = time.perf_counter()
        self._update_sequences(step)
        for copy in step.copies:
            self._adapter.copy(copy)
        output = self._adapter.run(step.rows, step.hidden) if step.rows else None
        if self._sampler:
            chosen, failed = self._sampler.sample(step.rows, output)
            result = Step(step.rows, chosen=chosen, failed=failed)
        else:
            result = replace(step, hidden=output)
        self._report = self._report._replace(
            memory=self._adapter.memory,
            tokens=self._report.tokens + sum(len(row.tokens) for row in step.rows),
            busy_seconds=self._report.busy_seconds + time.perf_counter() - began,
            sequences=len(self._sequences),
        )
        result.reports = [*step.reports, self._report]
        return result

    def _update_sequences(self, step: Step) -> None:
        for admission in step.admit:
            self._sequences.add(admission.sequence)
            if self._sampler:
                self._sampler.admit(admission)
        for sequence in step.release:
            self._sequences.discard(sequence)
            self._adapter.release(sequence)
            if self._sampler:
                self._sampler.release(sequence)

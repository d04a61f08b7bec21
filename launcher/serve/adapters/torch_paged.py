"""The tuned path on torch: all sequences of a step run as one, on the cache pool."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from launcher.serve.adapters import torch_attention
from launcher.serve.adapters.torch_graphs import Capture, Graphs, Shape, cuda_capture, shapes_for
from launcher.serve.adapters.torch_model import CutModel
from launcher.serve.adapters.torch_pool import Pool
from launcher.serve.limits import LARGE_BLOCK
from launcher.serve.step import Copy, Layout, Row

log = logging.getLogger(__name__)

_ROUNDING = 0.1  # relative; a wrong mask, slot or buffer gives about 1


class PagedRunner:
    def __init__(self, model: CutModel) -> None:
        transformers.AttentionInterface.register(torch_attention.NAME, torch_attention.attend)
        model.config.get_text_config()._attn_implementation = torch_attention.NAME
        self.flash = False
        self.graphs: Graphs | None = None
        self._model = model
        self._pool = Pool(Layout(1, 1, 1, 1))
        self.run([Row(0, 0, [0], 1, [0])], model.line[None])
        self.bytes_per_token = self._pool.bytes_per_slot

    @property
    def memory(self) -> int:
        return self._pool.nbytes

    def reserve(self, layout: Layout) -> None:
        plain, self._pool = self._pool.plain, Pool(layout)
        if self._model.line.is_cuda:
            flash = plain and self._model.line.dtype != torch.float32 and layout.block_size == LARGE_BLOCK
            self.accelerate(cuda_capture(), flash=flash)

    def accelerate(self, capture: Capture, *, flash: bool) -> None:
        """Turns on FlashAttention and graphs. Each is checked against the plain step, and dropped if it differs."""
        layout = self._pool.layout
        self._pool.hold(layout.blocks + 1)  # all at once, because a graph needs fixed addresses
        prompt = self._trial_prompt()
        self._run_eagerly([prompt], self._trial_hidden([prompt]))
        if flash:
            with self._dropped_if_it_fails("FlashAttention"):
                for rows in ([prompt], self._trial_rows(prompt, 1), self._trial_rows(prompt, 3)):
                    hidden = self._trial_hidden(rows)
                    expected = self._run_eagerly(rows, hidden)
                    _compare(self._run_eagerly(rows, hidden, flash=True), expected)
                self.flash = True
            self._run_eagerly([prompt], self._trial_hidden([prompt]))  # a failed trial may have left NaNs
        with self._dropped_if_it_fails("CUDA graphs"):
            shapes = shapes_for(layout, flash=self.flash)
            graphs = Graphs(shapes, layout.blocks, self._run_static, capture, self._model.line)
            for shape in shapes:
                self._check(graphs, shape, prompt)
            self.graphs = graphs

    def copy(self, copy: Copy) -> None:
        self._pool.copy(copy)

    def release(self, sequence: int) -> None:
        """Does nothing: the scheduler keeps the account of the pool's blocks."""

    def run(self, rows: Sequence[Row], hidden: Any) -> Any:
        if self.graphs and (shape := self.graphs.find(rows)):
            output, wanted = self.graphs.run(shape, rows, hidden), self._model.wanted(rows)
            return output if wanted is None else output[wanted]
        return self._run_eagerly(rows, hidden, flash=self.flash)

    def _run_eagerly(self, rows: Sequence[Row], hidden: Any, *, flash: bool = False) -> Any:
        self._pool.hold(1 + max(max(row.blocks) for row in rows))
        batch = torch_attention.batch_of_rows(rows, self._pool, self._model.device, flash=flash)
        return self._model.run_rows(rows, hidden, use_cache=False, ddpctl_batch=batch)

    def _run_static(self, tokens: Any, positions: Any, tables: Any, hidden: Any) -> Any:
        batch = torch_attention.batch_of_tensors(positions, tables, self._pool, flash=self.flash)
        return self._model.run(tokens, positions, hidden, None, use_cache=False, ddpctl_batch=batch)

    def _check(self, graphs: Graphs, shape: Shape, prompt: Row) -> None:
        rows = self._trial_rows(prompt, min(shape.tokens, 3))
        hidden = self._trial_hidden(rows)
        found = graphs.run(shape, rows, hidden).clone()  # first, so that it cannot read what the eager step stored
        _compare(found, self._run_eagerly(rows, hidden))

    def _trial_prompt(self) -> Row:
        """A prompt that spans two blocks in reverse order, if the pool and the context are large enough."""
        layout = self._pool.layout
        length = max(min(layout.block_size * 5 // 4, layout.context - 3), 1)
        blocks = [1, 0] if layout.context > layout.block_size else [0]
        return Row(0, 0, [index * 7 % 61 for index in range(length)], 1, blocks)

    def _trial_rows(self, prompt: Row, count: int) -> list[Row]:
        return [Row(0, prompt.end, torch.randint(61, (count,)).tolist(), count, prompt.blocks)]

    def _trial_hidden(self, rows: Sequence[Row]) -> Any:
        line = self._model.line
        return line.new_empty(sum(len(row.tokens) for row in rows), len(line)).normal_()

    @contextlib.contextmanager
    def _dropped_if_it_fails(self, feature: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            log.warning("warning: this stage runs more slowly, without %s: %s", feature, reason)


def _compare(found: Any, expected: Any) -> None:
    error = float((found.float() - expected.float()).norm() / expected.float().norm())
    if not error < _ROUNDING:
        raise ValueError(f"the result differs from the plain step's by {error:.0%}")

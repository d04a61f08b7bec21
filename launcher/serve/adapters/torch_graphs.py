"""Short steps as captured CUDA graphs, so that the GPU does not wait for Python between kernels.

A graph has fixed shapes and addresses. So each token of a step becomes a row of its own in a static buffer, and spare
rows write to a block that no sequence owns. All of a layer's keys are stored before any are read, so the tokens of one
sequence still see each other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher.serve.step import Layout, Row

Forward = Callable[[Any, Any, Any, Any], Any]  # from tokens, positions, block tables and hidden states
Capture = Callable[[Callable[[], Any]], tuple[Callable[[], None], Any]]  # to a replay, and the tensor that it fills

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_MOST_GATHERED = 2**16  # keys, in one layer


class Shape(NamedTuple):
    tokens: int
    blocks: int


class _Graph(NamedTuple):
    inputs: Any  # for each token: itself, its position and its block table
    hidden: Any
    replay: Callable[[], None]
    output: Any


def shapes_for(layout: Layout, *, flash: bool) -> list[Shape]:
    """Lists the graphs to capture, cheapest first. Without FlashAttention, a graph pays for its whole block table."""
    widest = math.ceil(layout.context / layout.block_size)
    sizes = [size for size in _SIZES if size <= max(64, layout.max_batch)]
    if flash:
        return [Shape(size, widest) for size in sizes]
    widths = sorted({min(length // layout.block_size, widest) for length in (512, 2048, 8192, 32_768)})
    shapes = (Shape(size, width) for size in sizes for width in widths)
    return [shape for shape in shapes if shape.tokens * shape.blocks * layout.block_size <= _MOST_GATHERED]


def cuda_capture() -> Capture:
    memory = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their temporaries

    def capture(work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # A model that waits for the GPU cannot be captured. This finds it out before a capture is left half done.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, pool=memory):
            output = work()
        return graph.replay, output

    return capture


class Graphs:
    def __init__(
        self, shapes: Sequence[Shape], spare_block: int, forward: Forward, capture: Capture, line: Any
    ) -> None:
        """`line` is one token's hidden state, for its width, type and device."""
        self._spare_block = spare_block
        self._graphs = {shape: self._capture(shape, forward, capture, line) for shape in reversed(shapes)}
        self.shapes = shapes

    def find(self, rows: Sequence[Row]) -> Shape | None:
        tokens, blocks = sum(len(row.tokens) for row in rows), max(len(row.blocks) for row in rows)
        return next((shape for shape in self.shapes if shape.tokens >= tokens and shape.blocks >= blocks), None)

    def run(self, shape: Shape, rows: Sequence[Row], hidden: Any) -> Any:
        """Returns a line for each token. The next run overwrites it."""
        graph, inputs, count = self._graphs[shape], self._blank(shape), 0
        for row in rows:
            lines = inputs[count : count + len(row.tokens)]
            lines[:, 0], lines[:, 1] = row.tokens, range(row.position, row.end)
            lines[:, 2 : 2 + len(row.blocks)] = row.blocks
            count += len(row.tokens)
        graph.inputs.copy_(torch.from_numpy(inputs))
        if hidden is not None:
            graph.hidden[:count] = hidden
        graph.replay()
        return graph.output[:count]

    def _capture(self, shape: Shape, forward: Forward, capture: Capture, line: Any) -> _Graph:
        inputs = torch.from_numpy(self._blank(shape)).to(line.device)
        hidden = line.new_zeros(shape.tokens, len(line))
        return _Graph(inputs, hidden, *capture(lambda: forward(inputs[:, 0], inputs[:, 1], inputs[:, 2:], hidden)))

    def _blank(self, shape: Shape) -> Any:
        inputs = np.full((shape.tokens, 2 + shape.blocks), self._spare_block, np.int64)
        inputs[:, :2] = 0
        return inputs

"""The pipeline's sizes, from the options and from what each stage can do."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from launcher.serve.options import ServerOptions
from launcher.serve.step import Abilities, Layout

LARGE_BLOCK = 256  # FlashAttention reads no smaller ones
_USUAL_BLOCK, _SMALL_BLOCK = 64, 16
_KEPT_CONTEXTS = 4
_KEPT_WITH_UNKNOWN_MEMORY = 16_384


class Limits(NamedTuple):
    stages: int
    max_batch: int
    layout: Layout
    chunk: int  # tokens of one prompt in a step
    keep_tokens: int  # for the prefix cache; 0 turns it off
    speculate: bool


def choose_limits(options: ServerOptions, longest: int, stages: Sequence[Abilities]) -> Limits:
    """`longest` is the model's own context."""
    measured = [stage.cache_tokens for stage in stages if stage.cache_tokens]
    room = options.cache_tokens or min(measured, default=None)
    context = min(limit for limit in (longest, options.max_context, room) if limit)
    tokens = room if options.cache_tokens and room else min(room or math.inf, context * options.max_batch)
    # Each sequence leaves part of a block empty, which a small pool cannot afford.
    sizes = (LARGE_BLOCK, _USUAL_BLOCK) if any(stage.flash for stage in stages) else (_USUAL_BLOCK,)
    size = next((size for size in sizes if tokens >= 2 * size * options.max_batch), _SMALL_BLOCK)
    known = options.cache_tokens or len(measured) == len(stages)
    keep = _KEPT_CONTEXTS * context if known else min(_KEPT_CONTEXTS * context, _KEPT_WITH_UNKNOWN_MEMORY)
    # A cache outside the pool can be neither shared nor rolled back.
    paged = all(stage.paged for stage in stages)
    return Limits(
        stages=len(stages),
        max_batch=options.max_batch,
        layout=Layout(math.ceil(tokens / size), size, context, options.max_batch),
        chunk=min(stage.chunk for stage in stages),
        keep_tokens=keep if paged else 0,
        speculate=paged and options.speculation == "ngram",
    )

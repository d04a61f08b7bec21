"""Attention for a step whose sequences lie end to end in one row, with no padding.

Everything else in a layer works token by token, so it runs once for the whole step. Here the step is taken apart
again, and each sequence sees only its own cache.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from launcher.serve.step import Row

NAME = "ddpctl"

_GROWTH = 64  # tokens


class KeyValueCache:
    """One sequence's keys and values in one layer, with some room to grow."""

    def __init__(self) -> None:
        self._keys: Any = None
        self._values: Any = None
        self._room = 0

    def extend(self, position: int, keys: Any, values: Any) -> tuple[Any, Any]:
        count = keys.shape[2]
        end = position + count
        if end > self._room:
            self._room = end + _GROWTH
            self._keys = self._grown(self._keys, keys, position)
            self._values = self._grown(self._values, values, position)
        self._keys.narrow(2, position, count).copy_(keys)
        self._values.narrow(2, position, count).copy_(values)
        return self._keys.narrow(2, 0, end), self._values.narrow(2, 0, end)

    def _grown(self, old: Any, like: Any, used: int) -> Any:
        new = like.new_empty(1, like.shape[1], self._room, like.shape[3])
        if used:
            new[:, :, :used] = old[:, :, :used]
        return new


# A sequence's caches, by the identity of the attention module.
Caches = dict[int, KeyValueCache]


def attend(
    module: Any, query: Any, key: Any, value: Any, mask: None, *, ddpctl_step: Sequence[tuple[Row, Caches]], **how: Any
) -> tuple[Any, None]:
    """Has the signature of transformers' attention interface. Tensors are (1, heads, tokens, width)."""
    counts = [len(row.tokens) for row, _ in ddpctl_step]
    pieces = zip(ddpctl_step, *(tensor.split_with_sizes(counts, 2) for tensor in (query, key, value)), strict=True)
    outputs = [
        _attend_one(module, queries, caches[id(module)].extend(row.position, keys, values), how)
        for (row, caches), queries, keys, values in pieces
    ]
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None


def _attend_one(module: Any, query: Any, cached: tuple[Any, Any], how: dict[str, Any]) -> Any:
    keys, values = cached
    _, heads, count, width = query.shape
    window = how.get("sliding_window", getattr(module, "sliding_window", None))
    if window and keys.shape[2] >= window + count:
        keys, values = keys[:, :, 1 - window - count :], values[:, :, 1 - window - count :]
    mask = _mask(query, keys.shape[2], window) if count > 1 else None
    if how.get("softcap") is not None or how.get("s_aux") is not None:
        # The fused kernel knows neither capped scores nor attention sinks.
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, keys, values, mask, **how)[0].transpose(1, 2)
    fused = torch.nn.functional.scaled_dot_product_attention
    if count > 1:
        return fused(query, keys, values, mask, scale=how.get("scaling"), enable_gqa=True)
    # Heads that share keys pose as the tokens of one head, so that the cache is read once.
    grouped = query.reshape(1, keys.shape[1], -1, width)
    return fused(grouped, keys, values, scale=how.get("scaling")).reshape(1, heads, 1, -1)


def _mask(query: Any, length: int, window: int | None) -> Any:
    count = query.shape[2]
    barred = query.new_full((1, 1, count, length), float("-inf"))
    future = barred.triu(length - count + 1)
    return future + barred.tril(length - count - window) if window else future

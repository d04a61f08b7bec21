"""Paged attention for a step whose sequences lie end to end in one row, with no padding.

Everything else in a layer works token by token, so it runs once for the whole step. Attention is one call too: to
FlashAttention, which reads the pool in place, or else to SDPA for each group of rows, on keys gathered from the pool.
"""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from launcher.serve.adapters import paging
from launcher.serve.adapters.torch_pool import Pool
from launcher.serve.step import Row

NAME = "ddpctl"


@dataclass
class _Group:
    """Rows with `count` tokens each."""

    tokens: Any  # their indices in the step, as a slice if they are neighbours
    count: int
    starts: Any
    tables: Any
    longest: int
    first_slot: int | None = None
    views: dict[int | None, tuple[Any, Any]] = field(default_factory=dict)  # by window: the slots and the mask


class _Varlen(NamedTuple):
    query_bounds: Any
    key_bounds: Any
    longest_query: int
    longest: int
    ends: Any
    tables: Any


class Batch(NamedTuple):
    """What attention needs to know of a step. It is built once, for all layers."""

    pool: Pool
    slots: Any
    groups: Sequence[_Group] = ()
    varlen: _Varlen | None = None


def batch_of_rows(rows: Sequence[Row], pool: Pool, device: str, *, flash: bool) -> Batch:
    tensor, size = functools.partial(torch.as_tensor, device=device), pool.layout.block_size
    slots, counts = tensor(paging.new_slots(rows, size)), [len(row.tokens) for row in rows]
    if flash:
        ends = [row.end for row in rows]
        tables = tensor(paging.block_tables(rows))
        return Batch(pool, slots, varlen=_varlen(tensor(counts), max(counts), tensor(ends), max(ends), tables))
    bounds, groups = [0, *itertools.accumulate(counts)], []
    for indices in paging.group_rows(rows):
        own = [rows[index] for index in indices]
        tokens = [token for index in indices for token in range(bounds[index], bounds[index + 1])]
        groups.append(
            _Group(
                slice(tokens[0], tokens[-1] + 1) if tokens[-1] - tokens[0] < len(tokens) else tensor(tokens),
                len(own[0].tokens),
                tensor([row.position for row in own]),
                tensor(paging.block_tables(own)),
                max(row.end for row in own),
                paging.first_slot(own, size),
            )
        )
    return Batch(pool, slots, groups)


def batch_of_tensors(positions: Any, tables: Any, pool: Pool, *, flash: bool) -> Batch:
    """Describes rows of one token each. Nothing here reads a tensor's values, so a CUDA graph can capture it."""
    size = pool.layout.block_size
    slots = tables.gather(1, positions[:, None] // size)[:, 0] * size + positions % size
    longest = tables.shape[1] * size
    if flash:
        return Batch(pool, slots, varlen=_varlen(torch.ones_like(positions), 1, positions + 1, longest, tables))
    return Batch(pool, slots, [_Group(slice(None), 1, positions, tables, longest)])


def _varlen(counts: Any, longest_query: int, ends: Any, longest: int, tables: Any) -> _Varlen:
    query_bounds, key_bounds = (torch.nn.functional.pad(one.cumsum(0), (1, 0)).int() for one in (counts, ends))
    return _Varlen(query_bounds, key_bounds, longest_query, longest, ends.int(), tables.int().contiguous())


def attend(
    module: Any, query: Any, key: Any, value: Any, mask: None, *, ddpctl_batch: Batch, **how: Any
) -> tuple[Any, None]:
    """Has the signature of transformers' attention interface. Tensors are (1, heads, tokens, width)."""
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attend_tokens(module, queries, keys, values, ddpctl_batch, how)[None], None


def attend_tokens(module: Any, queries: Any, keys: Any, values: Any, batch: Batch, how: dict[str, Any]) -> Any:
    """Stores the keys and values, and attends. Tensors are (tokens, heads, width)."""
    pool, slots, groups, varlen = batch
    held = pool.write(module, slots, keys, values)
    window = how["sliding_window"] if "sliding_window" in how else getattr(module, "sliding_window", None)
    if how.get("softcap") is not None or how.get("s_aux") is not None:
        pool.plain = False
    if varlen:
        return _attend_in_place(queries, held, varlen, pool, window, how.get("scaling"))
    if len(groups) == 1:
        return _attend_group(module, queries, held, groups[0], pool, window, how)
    output = queries.new_empty(*queries.shape[:2], values.shape[-1])
    for group in groups:
        output[group.tokens] = _attend_group(module, queries[group.tokens], held, group, pool, window, how)
    return output


def _attend_in_place(
    queries: Any, held: tuple[Any, Any], varlen: _Varlen, pool: Pool, window: int | None, scale: float | None
) -> Any:
    keys, values = (tensor.unflatten(0, (-1, pool.layout.block_size)) for tensor in held)
    return varlen_attn(
        queries.contiguous(),
        keys,
        values,
        varlen.query_bounds,
        varlen.key_bounds,
        varlen.longest_query,
        varlen.longest,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
        seqused_k=varlen.ends,
        block_table=varlen.tables,
    )


def _attend_group(
    module: Any, queries: Any, held: tuple[Any, Any], group: _Group, pool: Pool, window: int | None, how: dict[str, Any]
) -> Any:
    if window not in group.views:
        group.views[window] = _view(group, window, pool.layout.block_size, queries)
    slots, mask = group.views[window]
    rows, (_, heads, width), scale = len(group.starts), queries.shape, how.get("scaling")
    read = (tensor[slots] if isinstance(slots, slice) else tensor.index_select(0, slots) for tensor in held)
    keys, values = (tensor.view(rows, -1, *tensor.shape[1:]).transpose(1, 2) for tensor in read)
    if pool.plain and group.count == 1:
        # Heads that share keys pose as the tokens of one head, so that the keys are read once.
        grouped = queries.reshape(rows, keys.shape[1], -1, width)
        return scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(rows, heads, -1)
    queries = queries.unflatten(0, (rows, -1)).transpose(1, 2)
    if not pool.plain:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, queries, keys, values, mask, **how)[0].flatten(0, 1).contiguous()
    if queries.is_cuda:  # there a mask with shared keys would select the kernel that holds all scores in memory
        keys, values = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (keys, values))
    output = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=not queries.is_cuda)
    return output.transpose(1, 2).flatten(0, 1).contiguous()


def _view(group: _Group, window: int | None, block_size: int, like: Any) -> tuple[Any, Any]:
    arange = functools.partial(torch.arange, device=like.device)
    length = paging.keys_needed(group.longest, group.count, window)
    positions = paging.key_positions(group.starts, group.count, length, arange)
    seen = paging.visible(group.starts, group.count, positions, window, arange)
    mask = like.new_zeros(seen.shape).masked_fill_(~seen, -math.inf)
    if group.first_slot is None:
        return paging.key_slots(group.tables, positions, group.starts + group.count, block_size, arange).flatten(), mask
    end = group.first_slot + group.longest
    return slice(end - length, end), mask

"""From block tables to slots of the cache pool, for both engines. A slot holds one token's keys and values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.serve.step import Layout, Row


def group_rows(rows: Sequence[Row]) -> list[list[int]]:
    """Groups the rows that attend as one padded batch. Beyond 512 tokens, none is twice as long as another."""
    alone, by_length = [], defaultdict(list)
    for index, row in enumerate(rows):
        if row.position and len(row.tokens) == 1:
            by_length[(row.position // 512).bit_length()].append(index)
        else:
            alone.append([index])
    return [*by_length.values(), *alone]


def block_tables(rows: Sequence[Row]) -> NDArray[np.int64]:
    tables = np.zeros((len(rows), max(len(row.blocks) for row in rows)), np.int64)
    for table, row in zip(tables, rows, strict=True):
        table[: len(row.blocks)] = row.blocks
    return tables


def new_slots(rows: Sequence[Row], block_size: int) -> list[int]:
    return [
        row.blocks[position // block_size] * block_size + position % block_size
        for row in rows
        for position in range(row.position, row.end)
    ]


def first_slot(rows: Sequence[Row], block_size: int) -> int | None:
    """For one row whose blocks are neighbours, returns where they start. Its keys can then be read without a copy."""
    blocks = list(rows[0].blocks[: (rows[0].end - 1) // block_size + 1])
    in_one_piece = len(rows) == 1 and blocks == list(range(blocks[0], blocks[0] + len(blocks)))
    return blocks[0] * block_size if in_one_piece else None


def keys_needed(longest: int, count: int, window: int | None) -> int:
    """How many keys the last `count` tokens of a sequence can see together."""
    return min(longest, window + count - 1) if window else longest


def key_positions(starts: Any, count: int, length: int, arange: Callable[[int], Any]) -> Any:
    """Returns the `length` positions that each row reads. This and the next two take NumPy arrays or torch tensors."""
    return (starts + (count - length)).clip(0)[:, None] + arange(length)


def key_slots(tables: Any, positions: Any, ends: Any, block_size: int, arange: Callable[[int], Any]) -> Any:
    # Padding reads the row's own first slot. Another could hold a NaN, which no mask would hide.
    held = positions * (positions < ends[:, None])
    return tables[arange(len(tables))[:, None], held // block_size] * block_size + held % block_size


def visible(starts: Any, count: int, positions: Any, window: int | None, arange: Callable[[int], Any]) -> Any:
    """Returns the attention mask, as (rows, 1, queries, keys)."""
    distance = (starts[:, None] + arange(count))[:, None, :, None] - positions[:, None, None, :]
    return (distance >= 0) & (distance < window) if window else distance >= 0


def slots_to_hold(blocks: int, held: int, layout: Layout) -> int:
    """Returns the size of a pool that grows with its use, once it must hold this many blocks."""
    needed = blocks * layout.block_size
    return held if needed <= held else max(needed, min(held * 3 // 2, layout.blocks * layout.block_size))

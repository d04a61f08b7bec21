"""Who holds which block of the cache pool, and which prefixes the blocks hold. No I/O and no clock.

Every stage has a pool with the same block numbers, so this one account serves them all. Steps pass each stage in
order, so a block may be given to a new sequence while a step that uses it is still in flight.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.serve.step import Copy, Layout


@dataclass(eq=False)
class Block:
    """A node of the prefix tree. Its tokens follow those of its parent."""

    number: int
    parent: "Block | None" = field(repr=False)
    tokens: list[int] = field(default_factory=list)
    children: list["Block"] = field(default_factory=list, repr=False)
    users: int = 1


class Prefix(NamedTuple):
    whole: list[Block]
    last: Block | None  # it starts with the prefix's remaining tokens
    length: int


NO_PREFIX = Prefix([], None, 0)


class BlockPool:
    def __init__(self, layout: Layout, keep_tokens: int) -> None:
        """Blocks that no sequence uses keep their contents, up to `keep_tokens`."""
        self._size = layout.block_size
        self._keep = math.ceil(keep_tokens / self._size)
        self._free = list(range(layout.blocks))  # a heap: low numbers first, so that a growing pool stays small
        self._idle: dict[Block, None] = {}  # oldest first, and a child before its parent
        self._root = Block(-1, None)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._size)

    def find(self, tokens: Sequence[int]) -> Prefix:
        """Finds the longest start of `tokens` that the pool holds."""
        whole: list[Block] = []
        while True:
            start = len(whole) * self._size
            wanted, children = tokens[start : start + self._size], (whole[-1] if whole else self._root).children
            # Of equal blocks the newest is the likeliest to be continued.
            shared = {child: _common_length(child.tokens, wanted) for child in reversed(children)}
            best = max(shared, key=shared.__getitem__, default=None)
            if best is None or not shared[best]:
                return Prefix(whole, None, start)
            if shared[best] < self._size:
                return Prefix(whole, best, start + shared[best])
            whole.append(best)

    def cost(self, prefix: Prefix, tokens: int) -> int:
        """Counts the available blocks that a sequence of this length takes, if it starts with `prefix`."""
        return self.blocks_for(tokens) - sum(1 for block in prefix.whole if block.users)

    def open(self, prefix: Prefix) -> tuple[list[Block], list[Copy]]:
        """Makes a block table that starts with `prefix`. The stages must make the copies before it is used."""
        table, last, count = list(prefix.whole), prefix.last, prefix.length % self._size
        if last and not last.users and len(last.tokens) == count:  # it can be continued in place
            table, last = [*table, last], None
        for block in table:
            block.users += 1
            self._idle.pop(block, None)
        if last is None:
            return table, []
        self.grow(table, prefix.length)
        return table, [Copy(last.number, table[-1].number, count)]

    def grow(self, table: list[Block], tokens: int) -> bool:
        """Gives the table room for this many tokens, if there is any."""
        missing = self.blocks_for(tokens) - len(table)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._evict()
            parent = table[-1] if table else self._root
            table.append(Block(heapq.heappop(self._free), parent))
            parent.children.append(table[-1])
        return True

    def record(self, table: Sequence[Block], tokens: list[int], count: int) -> None:
        """Notes that the first `count` tokens are in the table's blocks, or will be after the steps in flight."""
        for index in reversed(range(self.blocks_for(count))):
            held = table[index].tokens
            if len(held) == self._size:
                break
            held += tokens[index * self._size + len(held) : min((index + 1) * self._size, count)]

    def close(self, table: Sequence[Block]) -> None:
        for block in reversed(table):
            block.users -= 1
            if not block.tokens:
                self._forget(block)
            elif not block.users:
                self._idle[block] = None
        while len(self._idle) > self._keep:
            self._evict()

    def _evict(self) -> None:
        oldest = next(iter(self._idle))
        del self._idle[oldest]
        self._forget(oldest)

    def _forget(self, block: Block) -> None:
        assert block.parent
        block.parent.children.remove(block)
        heapq.heappush(self._free, block.number)


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))

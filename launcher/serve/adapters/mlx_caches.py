"""The caches that an MLX model is given: views of the pool, or for recurrent models each sequence's own."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from launcher.serve.adapters import paging
from launcher.serve.step import Copy, Layout, Row


class _Group:
    """Rows that run as one batch, with their slots and masks, which all layers share."""

    def __init__(self, rows: Sequence[Row], block_size: int) -> None:
        self._block_size = block_size
        self._count, self._longest = len(rows[0].tokens), max(row.end for row in rows)
        self._starts = np.array([row.position for row in rows])
        self._tables = paging.block_tables(rows)
        self._first = paging.first_slot(rows, block_size)
        self._slots: dict[int | None, Any] = {}
        self.offset = mx.array(self._starts) if len(rows) > 1 else rows[0].position

        slots = paging.new_slots(rows, block_size)
        self.new_slots = mx.array(slots) if self._first is None else slice(slots[0], slots[-1] + 1)

    def slots(self, window: int | None) -> Any:
        if window not in self._slots:
            positions, ends = self._positions(window), self._starts + self._count
            slots = paging.key_slots(self._tables, positions, ends, self._block_size, np.arange).ravel()
            self._slots[window] = mx.array(slots) if self._first is None else slice(int(slots[0]), int(slots[-1]) + 1)
        return self._slots[window]

    def mask(self, kept: int | None, window: int | None, as_array: bool) -> Any:
        if len(self._starts) == 1 and not window and not as_array:
            return "causal" if self._count > 1 else None
        seen = paging.visible(self._starts, self._count, self._positions(kept), window, np.arange)
        return mx.array(seen if len(seen) > 1 else seen[0, 0])

    def _positions(self, window: int | None) -> Any:
        length = paging.keys_needed(self._longest, self._count, window)
        return paging.key_positions(self._starts, self._count, length, np.arange)


class _PagedLayer:
    """One layer's share of the pool, as (heads, slots, width), behind the interface of mlx-lm's caches."""

    group: _Group
    size: int

    def __init__(self, window: int | None) -> None:
        self.state: list[Any] = []
        self._window = window

    @property
    def offset(self) -> Any:
        return self.group.offset

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        return self.group.mask(self._window, window_size, return_array)

    def update_and_fetch(self, keys: Any, values: Any) -> list[Any]:
        if not self.state:
            self.state = [mx.zeros((new.shape[1], self.size, new.shape[3]), new.dtype) for new in (keys, values)]
        fetched = []
        for held, new in zip(self.state, (keys, values), strict=True):
            rows, heads, _, width = new.shape
            held[:, self.group.new_slots] = new.swapaxes(0, 1).reshape(heads, -1, width)
            fetched.append(held[:, self.group.slots(self._window)].reshape(heads, rows, -1, width).swapaxes(0, 1))
        return fetched


class PagedCaches:
    def __init__(self, model: Any, layout: Layout) -> None:
        self._layout = layout
        self._layers = [_PagedLayer(getattr(blank, "max_size", None)) for blank in make_prompt_cache(model)]
        self._slots = 0

    def for_rows(self, rows: Sequence[Row]) -> list[Any]:
        self._hold(1 + max(max(row.blocks) for row in rows))
        group = _Group(rows, self._layout.block_size)
        for layer in self._layers:
            layer.group, layer.size = group, self._slots
        return self._layers

    def copy(self, copy: Copy) -> None:
        self._hold(copy.target + 1)
        source, target = copy.source * self._layout.block_size, copy.target * self._layout.block_size
        for layer in self._layers:
            for held in layer.state:
                # Gathered, because a slice would share the pool's buffer, and the write would then copy all of it.
                held[:, target : target + copy.tokens] = held[:, mx.arange(source, source + copy.tokens)]

    def release(self, sequence: int) -> None:
        """Does nothing: the scheduler keeps the account of the pool's blocks."""

    def _hold(self, blocks: int) -> None:
        old, self._slots = self._slots, paging.slots_to_hold(blocks, self._slots, self._layout)
        if self._slots > old:
            for layer in self._layers:
                layer.state = [mx.pad(held, [(0, 0), (0, self._slots - old), (0, 0)]) for held in layer.state]
                mx.eval(layer.state)


class SequenceCaches:
    """Sequences that decode together share padded caches, for as long as the same ones come together."""

    def __init__(self, model: Any, layers: range) -> None:
        self._model = model
        self._layers = layers
        self._blank = make_prompt_cache(model)
        self._caches: dict[tuple[int, ...], list[Any]] = {}
        self._live: set[int] = set()

    def for_rows(self, rows: Sequence[Row]) -> list[Any]:
        own_layers = slice(self._layers.start, self._layers.stop)
        if rows[0].position == 0:
            self._live.add(rows[0].sequence)
            self._caches[(rows[0].sequence,)] = self._model.make_cache()[own_layers]
        own = self._gather(tuple(row.sequence for row in rows))
        # Models build their masks from one cache of each kind. Another stage's would stay empty here.
        kinds = {type(self._blank[number]): cache for number, cache in zip(self._layers, own, strict=True)}
        caches = [kinds.get(type(blank), blank) for blank in self._blank]
        caches[own_layers] = own
        return caches

    def copy(self, copy: Copy) -> None:
        raise NotImplementedError("the scheduler shares no blocks unless every stage is paged")

    def release(self, sequence: int) -> None:
        self._live.discard(sequence)
        self._caches = {group: caches for group, caches in self._caches.items() if self._live.intersection(group)}

    def _gather(self, group: tuple[int, ...]) -> list[Any]:
        if group not in self._caches:
            for old in [old for old in self._caches if len(old) > 1 and set(old) & set(group)]:
                shared = self._caches.pop(old)
                for index, sequence in enumerate(old):
                    if sequence in self._live:
                        self._caches[(sequence,)] = [cache.extract(index) for cache in shared]
            singles = [self._caches.pop((sequence,)) for sequence in group]
            by_layer = zip(*singles, strict=True)
            self._caches[group] = [caches[0].merge(caches) for caches in by_layer] if len(group) > 1 else singles[0]
        return self._caches[group]

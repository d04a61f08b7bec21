"""The cache pool on torch: for each attention layer, keys and values as (slots, heads, width)."""

from typing import Any

from launcher.serve.adapters.paging import slots_to_hold
from launcher.serve.step import Copy, Layout


class Pool:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.plain = True  # no layer has capped scores or attention sinks, which fused kernels do not know
        self._slots = 0
        self._layers: dict[Any, tuple[Any, Any]] = {}  # a layer's shapes show when it first runs

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor[0].nbytes for pair in self._layers.values() for tensor in pair)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self._layers.values() for tensor in pair)

    def hold(self, blocks: int) -> None:
        """Grows to at least this many blocks. That moves the tensors."""
        old, self._slots = self._slots, slots_to_hold(blocks, self._slots, self.layout)
        if self._slots > old:
            for layer, pair in self._layers.items():
                self._layers[layer] = self._like(pair[0]), self._like(pair[1])
                for grown, tensor in zip(self._layers[layer], pair, strict=True):
                    grown[:old] = tensor

    def write(self, layer: Any, slots: Any, keys: Any, values: Any) -> tuple[Any, Any]:
        """Stores a step's keys and values, and returns all of the layer's."""
        if layer not in self._layers:
            self._layers[layer] = self._like(keys), self._like(values)
        held = self._layers[layer]
        held[0].index_put_((slots,), keys)
        held[1].index_put_((slots,), values)
        return held

    def copy(self, copy: Copy) -> None:
        self.hold(copy.target + 1)
        source, target = copy.source * self.layout.block_size, copy.target * self.layout.block_size
        for pair in self._layers.values():
            for tensor in pair:
                tensor[target : target + copy.tokens] = tensor[source : source + copy.tokens]

    def _like(self, tensor: Any) -> Any:
        return tensor.new_zeros(self._slots, *tensor.shape[1:])

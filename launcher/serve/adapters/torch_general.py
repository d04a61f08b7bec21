"""The general path on torch: each sequence runs alone, with a cache of the model's own kind."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from launcher.serve.adapters.torch_model import CutModel
from launcher.serve.step import Copy, Layout, Row


class GeneralRunner:
    memory = 0  # transformers' caches do not report their size
    bytes_per_token = 0

    def __init__(self, model: CutModel) -> None:
        self._model = model
        self._keyword = next((name for name in ("cache", "cache_params") if name in model.accepts), "past_key_values")
        self._caches: dict[int, Any] = {}

    def reserve(self, layout: Layout) -> None:
        """Does nothing: each cache grows by itself."""

    def copy(self, copy: Copy) -> None:
        raise NotImplementedError("the scheduler shares no blocks unless every stage is paged")

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def run(self, rows: Sequence[Row], hidden: Any) -> Any:
        pieces = [None] * len(rows) if hidden is None else hidden.split([len(row.tokens) for row in rows])
        return torch.cat([self._run_one(row, piece) for row, piece in zip(rows, pieces, strict=True)])

    def _run_one(self, row: Row, hidden: Any) -> Any:
        if row.position == 0:
            self._caches[row.sequence] = self._new_cache()
        return self._model.run_rows([row], hidden, use_cache=True, **{self._keyword: self._caches[row.sequence]})

    def _new_cache(self) -> Any:
        cache, layers = transformers.DynamicCache(config=self._model.config), self._model.layers
        # Models read a sequence's length off one layer of each kind. Another stage's would stay empty here.
        own = {type(layer): layer for layer in cache.layers[layers.start : layers.stop]}
        for number, layer in enumerate(cache.layers):
            if number not in layers:
                cache.layers[number] = own.get(type(layer), layer)
        return cache

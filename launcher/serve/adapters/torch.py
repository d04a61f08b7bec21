"""A stage on PyTorch: the model's own `forward`, entered at the stage's first layer and left after its last."""

import inspect
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from launcher.contract.checkpoint import Checkpoint
from launcher.serve.adapters import torch_attention
from launcher.serve.adapters.torch_load import blank_embedding, layer_list, load_layers, pack_linear_layers
from launcher.serve.architectures import TORCH_BATCHED
from launcher.serve.step import Floats, Row


class _Left(Exception):
    """Carries the hidden states out of the model's `forward`."""


class TorchAdapter:
    def __init__(self, folder: str, checkpoint: Checkpoint, layers: range, dtype: str, device: str) -> None:
        self.device = _best_device() if device == "auto" else device
        self._layers = layers
        self._last = layers.stop == checkpoint.layers
        self._batched = checkpoint.architecture in TORCH_BATCHED
        self._dtype = getattr(torch, dtype)
        self._caches: dict[int, Any] = {}
        self._incoming: Any = None
        self._wanted: list[int] = []
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = load_layers(folder, checkpoint, layers, self._dtype)
        if layers.start > 0:
            blank_embedding(model)  # which a last stage has loaded only for its tied head
            model.get_input_embeddings().to(self._dtype)
        self._model = model.to(self.device)
        if self._batched:
            transformers.AttentionInterface.register(torch_attention.NAME, torch_attention.attend)
            model.config.get_text_config()._attn_implementation = torch_attention.NAME
            if self.device == "cpu":
                pack_linear_layers(model)
        self._accepts = inspect.signature(model.forward).parameters
        if layers.start > 0:
            layer_list(model, checkpoint.layers)[layers.start].register_forward_pre_hook(self._enter, with_kwargs=True)
        if self._last:
            model.get_output_embeddings().register_forward_pre_hook(self._keep_wanted)
        else:
            layer_list(model, checkpoint.layers)[layers.stop - 1].register_forward_hook(self._leave)

    @property
    def sequences(self) -> int:
        return len(self._caches)

    def release(self, sequence: int) -> None:
        self._caches.pop(sequence, None)

    def run(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        for row in rows:
            if row.position == 0:
                self._caches[row.sequence] = self._new_cache()
        with torch.inference_mode():
            if self._batched:
                step = [(row, self._caches[row.sequence]) for row in rows]
                return self._forward(rows, hidden, use_cache=False, ddpctl_step=step)
            ends = itertools.accumulate(len(row.tokens) for row in rows)
            pieces = [None] * len(rows) if hidden is None else np.split(hidden, list(ends)[:-1])
            keyword = next((name for name in ("cache", "cache_params") if name in self._accepts), "past_key_values")
            return np.concatenate(
                [
                    self._forward([row], piece, use_cache=True, **{keyword: self._caches[row.sequence]})
                    for row, piece in zip(rows, pieces, strict=True)
                ]
            )

    def _forward(self, rows: Sequence[Row], hidden: Floats | None, **arguments: Any) -> Floats:
        self._incoming = None if hidden is None else torch.from_numpy(hidden).to(self.device, self._dtype)[None]
        ends = itertools.accumulate(len(row.tokens) for row in rows)
        self._wanted = [end - 1 for row, end in zip(rows, ends, strict=True) if row.sampling]
        tokens = torch.tensor([[token for row in rows for token in row.tokens]], device=self.device)
        if "position_ids" in self._accepts:
            positions = [row.position + index for row in rows for index in range(len(row.tokens))]
            arguments["position_ids"] = torch.tensor([positions], device=self.device)
        try:
            output = self._model(input_ids=tokens, **arguments).logits
        except _Left as left:
            output = left.args[0]
        result: Floats = output[0].float().cpu().numpy()
        return result

    def _new_cache(self) -> Any:
        if self._batched:
            return defaultdict(torch_attention.KeyValueCache)
        cache = transformers.DynamicCache(config=self._model.config)
        # Models read a sequence's length off one layer of each kind. Another stage's would stay empty here.
        own = {type(layer): layer for layer in cache.layers[self._layers.start : self._layers.stop]}
        for number, layer in enumerate(cache.layers):
            if number not in self._layers:
                cache.layers[number] = own.get(type(layer), layer)
        return cache

    def _enter(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        # Not `inputs_embeds`: some models scale those, or add positions to them.
        return ((self._incoming, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": self._incoming})

    def _leave(self, layer: Any, args: Any, output: Any) -> None:
        raise _Left(output if isinstance(output, torch.Tensor) else output[0])

    def _keep_wanted(self, head: Any, args: tuple[Any, ...]) -> Any:
        return args[0][:, self._wanted]


def _best_device() -> str:
    if torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return "mps" if torch.backends.mps.is_available() else "cpu"

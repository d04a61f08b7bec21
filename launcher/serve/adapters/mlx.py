"""A stage on MLX. Arrays are lazy there, so the whole model is built and only this stage's part is ever computed."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import utils

from launcher.contract.checkpoint import Checkpoint, Tensor
from launcher.contract.errors import Finding, Refused
from launcher.serve.adapters.mlx_caches import PagedCaches, SequenceCaches
from launcher.serve.adapters.paging import group_rows
from launcher.serve.architectures import MLX_BATCHED, MLX_RECURRENT
from launcher.serve.step import Abilities, Copy, Hidden, Layout, Row

_TYPES = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16, "U32": mx.uint32, "I32": mx.int32}


class _Layer:
    """Takes a layer's place in the model. Models read attributes, such as the kind of attention, off their layers."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self._original = original
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class MlxAdapter:
    _caches: PagedCaches | SequenceCaches

    def __init__(self, folder: str, checkpoint: Checkpoint, layers: range, dtype: str, device: str) -> None:
        if device == "gpu" and not mx.metal.is_available():
            problem = "this stage was planned on a GPU, but MLX cannot use Metal"
            raise Refused(Finding(problem, "install mlx in a Python for arm64, or set `devices = []` to use the CPU"))
        if device == "cpu":
            mx.set_default_device(mx.cpu)
        self.device = "gpu" if mx.default_device() == mx.gpu else "cpu"
        self.abilities = Abilities(checkpoint.architecture not in MLX_RECURRENT, 512 if self.device == "gpu" else 128)
        self._layers = layers
        self._last = layers.stop == checkpoint.layers
        self._batched = checkpoint.architecture in MLX_BATCHED
        self._dtype = getattr(mx, dtype)
        self._incoming: Any = None
        self._outgoing: Any = None
        self._wanted = 1
        self._model = _load(folder, checkpoint, layers)
        if dtype != checkpoint.dtype:
            self._model.set_dtype(self._dtype)
        if mx.metal.is_available():
            # Otherwise macOS pages a large model out between tokens.
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        mx.set_cache_limit(256 * 2**20)
        stack = _layer_list(self._model)
        for number in layers:
            mx.eval(stack[number].parameters())
        self._cut(stack)

    @property
    def memory(self) -> int:
        return int(mx.get_active_memory())

    def reserve(self, layout: Layout) -> None:
        paged = self.abilities.paged
        self._caches = PagedCaches(self._model, layout) if paged else SequenceCaches(self._model, self._layers)

    def copy(self, copy: Copy) -> None:
        self._caches.copy(copy)

    def release(self, sequence: int) -> None:
        self._caches.release(sequence)

    def run(self, rows: Sequence[Row], hidden: Hidden | None) -> Any:
        ends = list(itertools.accumulate(len(row.tokens) for row in rows))
        pieces = None if hidden is None else np.split(hidden, ends[:-1])
        outputs: dict[int, Any] = {}
        for group in group_rows(rows) if self._batched else [[index] for index in range(len(rows))]:
            incoming = None if pieces is None else np.stack([pieces[i] for i in group])
            outputs.update(zip(group, self._forward([rows[i] for i in group], incoming), strict=True))
        return np.concatenate(
            [outputs[i][len(outputs[i]) - row.logits :] if self._last else outputs[i] for i, row in enumerate(rows)]
        )

    def _forward(self, rows: list[Row], hidden: Hidden | None) -> Any:
        caches = self._caches.for_rows(rows)
        if hidden is not None:
            incoming = mx.array(hidden)
            self._incoming = (incoming.view(mx.bfloat16) if hidden.dtype == np.uint16 else incoming).astype(self._dtype)
        self._wanted = max(1, *(row.logits for row in rows))
        logits = self._model(mx.array([row.tokens for row in rows]), cache=caches)
        output = logits.astype(mx.float32) if self._last else self._outgoing
        output = output.view(mx.uint16) if output.dtype == mx.bfloat16 else output
        mx.eval(output, [cache.state for cache in caches[self._layers.start : self._layers.stop]])
        return np.array(output)

    def _cut(self, stack: list[Any]) -> None:
        for number in set(range(len(stack))) - set(self._layers):
            stack[number] = _Layer(stack[number], lambda hidden, *args, **kwargs: hidden)
        if self._layers.start > 0:
            first = stack[self._layers.start]
            stack[self._layers.start] = _Layer(first, lambda _, *args, **kwargs: first(self._incoming, *args, **kwargs))
        final = stack[self._layers.stop - 1]

        def leave(*args: Any, **kwargs: Any) -> Any:
            self._outgoing = final(*args, **kwargs)
            return self._outgoing[:, -self._wanted :]  # only these need logits

        stack[self._layers.stop - 1] = _Layer(final, leave)


def _load(folder: str, checkpoint: Checkpoint, layers: range) -> Any:
    own = {tensor.name for tensor in checkpoint.tensors_for(layers)}
    foreign = {tensor.name: _placeholder(tensor) for tensor in checkpoint.tensors if tensor.name not in own}

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        name = utils.MODEL_REMAPPING.get(config["model_type"], config["model_type"])
        module = importlib.import_module(f"mlx_lm.models.{name}")
        whole = module.Model

        # Models decide how to convert all weights by looking for those of layer 0, so all must seem to be there.
        def sanitize(model: Any, weights: dict[str, Any]) -> Any:
            # Read now: Metal ends any work of the GPU that waits about 5 s, as it could for a slow disk.
            mx.eval([weights[name] for name in own & weights.keys()])
            weights = {**weights, **foreign}
            return whole.sanitize(model, weights) if hasattr(whole, "sanitize") else weights

        return type(whole.__name__, (whole,), {"sanitize": sanitize}), module.ModelArgs

    try:
        settings = _older_names(checkpoint.config)
        return utils.load_model(Path(folder), lazy=True, model_config=settings, get_model_classes=classes)[0]
    except (ImportError, ValueError, TypeError) as error:
        summary = " ".join(str(error).split())[:200]
        raise Refused(Finding(f"mlx-lm cannot load the model: {summary}", 'try engine = "torch"')) from None


def _older_names(config: dict[str, Any]) -> dict[str, Any]:
    """Restores the settings' names from before transformers 5. Without them mlx-lm silently takes its defaults."""
    rope = config.get("rope_parameters") or {}
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    older = {
        "rope_theta": rope.get("rope_theta"),
        "rope_scaling": rope if rope.get("rope_type", "default") != "default" else None,
        "rope_local_base_freq": local.get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor"),
        "sliding_window_pattern": config.get("_sliding_window_pattern"),
        "num_experts": config.get("num_local_experts"),
    }
    renamed = {**{key: value for key, value in older.items() if value is not None}, **config}
    return {**renamed, "text_config": _older_names(config["text_config"])} if config.get("text_config") else renamed


def _placeholder(tensor: Tensor) -> Any:
    """Stands in for another stage's tensor. It is lazy, and if it is used by mistake the result is plainly wrong."""
    kind = _TYPES.get(tensor.dtype, mx.uint8)
    return mx.full(tensor.shape, float("nan") if mx.issubdtype(kind, mx.floating) else 0, kind)


def _layer_list(model: Any) -> list[Any]:
    """Finds the list of layers that the model runs. `model.layers` may be only a copy of it."""
    first = model.layers[0]
    for module in model.modules():
        for value in module.values():
            if isinstance(value, list) and value and value[0] is first:
                return value
    raise Refused(Finding(f"{model.model_type} has no list of layers, so it cannot be served"))

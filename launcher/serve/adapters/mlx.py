"""A stage on MLX. Arrays are lazy there, so the whole model is built and only this stage's part is ever computed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache

from launcher.contract.checkpoint import Checkpoint, Tensor
from launcher.contract.errors import Finding, Refused
from launcher.serve.architectures import MLX_BATCHED
from launcher.serve.step import Floats, Row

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
    def __init__(self, folder: str, checkpoint: Checkpoint, layers: range, dtype: str) -> None:
        self.device = "gpu" if mx.default_device() == mx.gpu else "cpu"
        self._layers = layers
        self._last = layers.stop == checkpoint.layers
        self._batched = checkpoint.architecture in MLX_BATCHED
        self._dtype = getattr(mx, dtype)
        # Sequences that decode together share padded caches, for as long as the same ones come together.
        self._caches: dict[tuple[int, ...], list[Any]] = {}
        self._live: set[int] = set()
        self._incoming: Any = None
        self._outgoing: Any = None
        self._model = _load(folder, checkpoint, layers)
        if dtype != checkpoint.dtype:
            self._model.set_dtype(self._dtype)
        if mx.metal.is_available():
            # Otherwise macOS pages a large model out between tokens.
            mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
        mx.set_cache_limit(256 * 2**20)
        self._blank = make_prompt_cache(self._model)
        stack = _layer_list(self._model)
        for number in layers:
            mx.eval(stack[number].parameters())
        self._cut(stack)

    @property
    def sequences(self) -> int:
        return len(self._live)

    def release(self, sequence: int) -> None:
        self._live.discard(sequence)
        self._caches = {group: caches for group, caches in self._caches.items() if self._live.intersection(group)}

    def run(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        ends = list(itertools.accumulate(len(row.tokens) for row in rows))
        pieces = None if hidden is None else np.split(hidden, ends[:-1])
        outputs: dict[int, Floats] = {}
        for group in self._groups(rows):
            incoming = None if pieces is None else np.stack([pieces[i] for i in group])
            outputs.update(zip(group, self._forward([rows[i] for i in group], incoming), strict=True))
        return np.concatenate(
            [outputs[i] if row.sampling or not self._last else outputs[i][:0] for i, row in enumerate(rows)]
        )

    def _groups(self, rows: Sequence[Row]) -> list[list[int]]:
        """Rows that can run as one batch. Their lengths are within a factor of two, which bounds the padding."""
        alone, by_length = [], defaultdict(list)
        for index, row in enumerate(rows):
            if self._batched and row.position and len(row.tokens) == 1:
                by_length[(row.position // 512).bit_length()].append(index)
            else:
                alone.append([index])
        return [*by_length.values(), *alone]

    def _forward(self, rows: list[Row], hidden: Floats | None) -> Floats:
        if rows[0].position == 0:
            self._live.add(rows[0].sequence)
            self._caches[(rows[0].sequence,)] = make_prompt_cache(self._model)[self._layers.start : self._layers.stop]
        own = self._gather(tuple(row.sequence for row in rows))
        # Models build their masks from one cache of each kind. Another stage's would stay empty here.
        kinds = {type(self._blank[number]): cache for number, cache in zip(self._layers, own, strict=True)}
        caches = [kinds.get(type(blank), blank) for blank in self._blank]
        caches[self._layers.start : self._layers.stop] = own
        self._incoming = None if hidden is None else mx.array(hidden).astype(self._dtype)
        logits = self._model(mx.array([row.tokens for row in rows]), cache=caches)
        output = (logits if self._last else self._outgoing).astype(mx.float32)
        mx.eval(output, [cache.state for cache in own])
        return np.array(output)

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

    def _cut(self, stack: list[Any]) -> None:
        for number in set(range(len(stack))) - set(self._layers):
            stack[number] = _Layer(stack[number], lambda hidden, *args, **kwargs: hidden)
        if self._layers.start > 0:
            first = stack[self._layers.start]
            stack[self._layers.start] = _Layer(first, lambda _, *args, **kwargs: first(self._incoming, *args, **kwargs))
        final = stack[self._layers.stop - 1]

        def leave(*args: Any, **kwargs: Any) -> Any:
            self._outgoing = final(*args, **kwargs)
            return self._outgoing[:, -1:]  # only the last token needs logits

        stack[self._layers.stop - 1] = _Layer(final, leave)


def _load(folder: str, checkpoint: Checkpoint, layers: range) -> Any:
    own = {tensor.name for tensor in checkpoint.tensors_for(layers)}
    foreign = {tensor.name: _placeholder(tensor) for tensor in checkpoint.tensors if tensor.name not in own}

    def classes(config: dict[str, Any]) -> tuple[Any, Any]:
        whole, arguments = utils._get_classes(config)

        # Models decide how to convert all weights by looking for those of layer 0, so all must seem to be there.
        def sanitize(model: Any, weights: dict[str, Any]) -> Any:
            weights = {**weights, **foreign}
            return whole.sanitize(model, weights) if hasattr(whole, "sanitize") else weights

        return type(whole.__name__, (whole,), {"sanitize": sanitize}), arguments

    try:
        settings = _older_names(checkpoint.config)
        return utils.load_model(Path(folder), lazy=True, model_config=settings, get_model_classes=classes)[0]
    except (ValueError, TypeError) as error:
        summary = " ".join(str(error).split())[:200]
        raise Refused(Finding(f"mlx-lm cannot load the model: {summary}", 'try engine = "torch"')) from None


def _older_names(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 renamed some settings. mlx-lm would silently take its defaults for them, and answer wrongly."""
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
    """Takes no memory unless it is used, and then spoils the result rather than bending it."""
    kind = _TYPES.get(tensor.dtype, mx.uint8)
    return mx.full(tensor.shape, float("nan") if mx.issubdtype(kind, mx.floating) else 0, kind)


def _layer_list(model: Any) -> list[Any]:
    """`model.layers` may be a copy of the list that the model runs."""
    first = model.layers[0]
    for module in model.modules():
        for value in module.values():
            if isinstance(value, list) and value and value[0] is first:
                return value
    raise Refused(Finding(f"{model.model_type} has no list of layers, so it cannot be served"))

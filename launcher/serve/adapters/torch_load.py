"""Loading only some layers of a transformers model, in a way that leaves its own `forward` usable."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import safe_open

from launcher.contract.checkpoint import EMBEDDING, HEAD, NOT_TEXT, Checkpoint
from launcher.contract.errors import Finding, Refused
from launcher.serve.adapters.torch_fused import FusedLayer, can_fuse, share_rotation
from launcher.serve.adapters.torch_packed_load import PackedWeights


class _Nothing:
    """Stands for whatever a layer returns, be it a tensor or a tuple. The first real layer never looks at it."""

    def __getitem__(self, index: object) -> "_Nothing":
        return self

    def __iter__(self) -> Iterator["_Nothing"]:
        return iter((self, self))


class _Elsewhere(torch.nn.Module):  # type: ignore[misc]
    """A module that another stage runs. It keeps the plain attributes, which models read off their layers."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.__dict__.update({key: value for key, value in vars(original).items() if not key.startswith("_")})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Nothing()


class _BlankEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Stands in for the embedding, from whose output models take the shape, type and device of their masks."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding_dim = width
        self.register_buffer("weight", torch.zeros(()), persistent=False)

    def forward(self, tokens: Any) -> Any:
        return self.weight.new_zeros(*tokens.shape, self.embedding_dim)


def load_layers(folder: str, checkpoint: Checkpoint, layers: range, dtype: Any, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    whole = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if whole.config_class is type(config.get_text_config()):
        config = config.get_text_config()

    if checkpoint.setting("quantization"):  # MLX repeats its settings under this name, and transformers rejects them
        vars(config).pop("quantization_config", None)
    own = checkpoint.tensors_for(layers)
    with contextlib.ExitStack() as stack:
        # Read, not mapped: mapped pages would count against memory beside their converted copies.
        files = {
            name: stack.enter_context(safe_open(os.path.join(folder, name), "pt", backend="pread"))
            for name in {tensor.file for tensor in own}
        }
        plain = {tensor.name: files[tensor.file].get_slice(tensor.name) for tensor in own}
        packed = PackedWeights(checkpoint, layers, dict(plain), dtype, device)
        to_fuse: dict[int, Any] = {}

        def construct(model: Any, *args: Any, **kwargs: Any) -> None:
            whole.__init__(model, *args, **kwargs)
            stack = layer_list(model, checkpoint.layers)
            if can_fuse(checkpoint, {number: stack[number] for number in layers}):
                # They are joined as they are read. Joining them later would leave holes in a GPU's memory.
                packed.set_layers_aside()
                for number in layers:
                    to_fuse[number], stack[number] = stack[number], _Elsewhere(stack[number])
            if checkpoint.setting("quantization"):
                packed.replace_modules(model, stack, functools.partial(_replace, model))
            _remove_foreign_modules(model, checkpoint, layers)
            with torch.device("cpu"):  # which matrices stay packed is known only now that the model has its modules
                plain.clear()
                plain.update(packed.plain_weights())

        # transformers finds a model's weight conversions by the name and module of its class.
        partial: Any = type(whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__})
        model, found = partial.from_pretrained(
            None, config=config, state_dict=plain, dtype=dtype, device_map={"": device}, output_loading_info=True
        )
        packed.fill()
        for number, original in to_fuse.items():
            read = functools.partial(packed.read_aside, number)
            layer_list(model, checkpoint.layers)[number] = FusedLayer(original, read)
        if to_fuse:
            share_rotation(model)
    if found["missing_keys"]:
        missing = sorted(found["missing_keys"])
        raise Refused(Finding(f"the model's files lack {len(missing)} of its weights, such as {missing[0]}"))
    return model.requires_grad_(False)


def layer_list(model: Any, count: int) -> Any:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and not set(name.split(".")) & {*NOT_TEXT}:
            return module
    raise Refused(Finding(f"{type(model).__name__} has no list of {count} layers, so it cannot be served"))


def blank_embedding(model: Any) -> None:
    _replace(model, model.get_input_embeddings(), _BlankEmbedding(model.get_input_embeddings().embedding_dim))


def _remove_foreign_modules(model: Any, checkpoint: Checkpoint, layers: range) -> None:
    if len(layers) < checkpoint.layers:
        stack = layer_list(model, checkpoint.layers)
        for number in set(range(len(stack))) - set(layers):
            stack[number] = _Elsewhere(stack[number])
    parts = checkpoint.parts_for(layers)
    if EMBEDDING not in parts:
        blank_embedding(model)
    if HEAD not in parts:
        _replace(model, model.get_output_embeddings(), _Elsewhere(model.get_output_embeddings()))
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in NOT_TEXT:
            _replace(model, module, _Elsewhere(module))
    left = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    model.all_tied_weights_keys = {a: b for a, b in model.all_tied_weights_keys.items() if a in left and b in left}


def _replace(model: Any, old: Any, new: Any) -> None:
    for name in [name for name, module in model.named_modules() if module is old]:
        model.set_submodule(name, new)

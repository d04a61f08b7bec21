"""Loading only some layers of a transformers model, in a way that leaves its own `forward` usable."""

import contextlib
import os
import platform
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import safe_open

from launcher.contract.checkpoint import EMBEDDING, HEAD, NOT_TEXT, Checkpoint
from launcher.contract.errors import Finding, Refused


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
    """Models take the shape, type and device of their masks and positions from the embedding's output."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding_dim = width
        self.register_buffer("weight", torch.zeros(()), persistent=False)

    def forward(self, tokens: Any) -> Any:
        return self.weight.new_zeros(*tokens.shape, self.embedding_dim)


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer whose weights oneDNN has laid out once, rather than on every call."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)
        self.offset = None if linear.bias is None else linear.bias.detach().clone()

    def forward(self, inputs: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.packed, self.offset, "none", [], "")


def load_layers(folder: str, checkpoint: Checkpoint, layers: range, dtype: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    whole = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if whole.config_class is type(config.get_text_config()):
        config = config.get_text_config()

    def construct(model: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(model, *args, **kwargs)
        _remove_foreign_modules(model, checkpoint, layers)

    # transformers finds a model's weight conversions by the name and module of its class.
    partial: Any = type(whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__})
    own = checkpoint.tensors_for(layers)
    with contextlib.ExitStack() as stack:
        # Read, not mapped: mapped pages would count against memory beside their converted copies.
        files = {
            name: stack.enter_context(safe_open(os.path.join(folder, name), "pt", backend="pread"))
            for name in {tensor.file for tensor in own}
        }
        weights = {tensor.name: files[tensor.file].get_slice(tensor.name) for tensor in own}
        model, found = partial.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True
        )
    if found["missing_keys"]:
        missing = sorted(found["missing_keys"])
        raise Refused(Finding(f"the model's files lack {len(missing)} of its weights, such as {missing[0]}"))
    return model.requires_grad_(False)


def layer_list(model: Any, count: int) -> Any:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and not set(name.split(".")) & {*NOT_TEXT}:
            return module
    raise Refused(Finding(f"{type(model).__name__} has no list of {count} layers, so it cannot be served"))


def pack_linear_layers(model: Any) -> None:
    """On x86 this about doubles the speed of small batches, and rounds a row the same whatever the batch's size."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return
    # oneDNN and torch each keep 1,024 kernels, one per batch size and weight shape: 600 MB in the end.
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "64")
    usable = [torch.float32, *([torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [])]
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        if model.get_submodule(name).weight.dtype in usable:
            model.set_submodule(name, _PackedLinear(model.get_submodule(name)))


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

"""Faster stand-ins for some of a model's modules."""

import os
import platform
from typing import Any

import torch


class _PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """A linear layer whose weights oneDNN has laid out once, rather than on every call."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 16)
        self.offset = None if linear.bias is None else linear.bias.detach().clone()

    def forward(self, inputs: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.packed, self.offset, "none", [], "")


class _FusedNorm(torch.nn.Module):  # type: ignore[misc]
    """RMS normalisation as one operator, where transformers spells out eight."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = norm.weight, norm.variance_epsilon

    def forward(self, inputs: Any) -> Any:
        return torch.rms_norm(inputs, self.weight.shape, self.weight, self.variance_epsilon)


def limit_kernel_caches() -> None:
    """oneDNN and torch each keep 1,024 kernels, one per batch size and weight shape: 600 MB in the end.

    They read their limits when the first kernel runs.
    """
    for limit in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(limit, "64")


def pack_linear_layers(model: Any) -> None:
    """Packs linear layers for oneDNN. On x86 small batches get about twice as fast, and round as large ones do."""
    if platform.machine().lower() not in ("x86_64", "amd64") or not torch.backends.mkldnn.is_available():
        return
    usable = [torch.float32, torch.bfloat16] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else [torch.float32]
    for name in [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]:
        if model.get_submodule(name).weight.dtype in usable:
            model.set_submodule(name, _PackedLinear(model.get_submodule(name)))


def fuse_norms(model: Any) -> None:
    for name, norm in list(model.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon") and norm.weight.ndim == 1:
            fused, trial = _FusedNorm(norm), torch.randn_like(norm.weight)[None] + 1
            # Some models compute something else under this name.
            if torch.allclose(fused(trial), norm(trial), rtol=4 * torch.finfo(trial.dtype).eps, atol=1e-6):
                model.set_submodule(name, fused)

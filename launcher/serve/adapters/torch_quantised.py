"""Modules that keep MLX's packed weights packed."""

from collections.abc import Sequence
from typing import Any

import torch

from launcher.serve.adapters.torch_kernels import Packed, choose_kernel


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """Like the other two modules, it is made before the model is loaded and filled afterwards."""

    def __init__(self, bias: Any = None) -> None:
        super().__init__()
        self.bias = bias

    def fill(self, weight: Packed) -> "PackedLinear":
        self._multiply, self.packed_bytes = choose_kernel(weight)
        return self

    def forward(self, inputs: Any) -> Any:
        if inputs.ndim > 2:
            return self.forward(inputs.flatten(0, -2)).unflatten(0, inputs.shape[:-1])
        if not inputs.shape[0]:  # the kernels take no empty batch
            return self.forward(inputs.new_zeros(1, inputs.shape[1]))[:0]
        outputs = self._multiply(inputs).to(inputs.dtype)
        return outputs if self.bias is None else outputs + self.bias


class PackedEmbedding(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any, dtype: Any) -> None:
        super().__init__()
        self.embedding_dim = original.embedding_dim
        self._dtype = dtype
        self._scale = getattr(original, "scalar_embed_scale", 1.0)  # Gemma's

    def fill(self, weight: Packed) -> None:
        self._packed, self.packed_bytes = weight, weight.nbytes
        self.weight = weight.scales.new_zeros((), dtype=self._dtype)  # models read their type and device off it

    def forward(self, tokens: Any) -> Any:
        return (self._packed.rows(tokens).matrix() * self._scale).to(self._dtype)


class PackedExperts(torch.nn.Module):  # type: ignore[misc]
    """Has the interface that transformers' mixtures of experts share."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.activation = original.act_fn
        self.experts = torch.nn.ModuleList()

    def fill(self, experts: Sequence[Sequence[Packed]]) -> None:
        """Takes each expert's gate, up and down matrices."""
        self.experts.extend(torch.nn.ModuleList(PackedLinear().fill(one) for one in three) for three in experts)

    def forward(self, hidden: Any, chosen: Any, weights: Any) -> Any:
        output = torch.zeros_like(hidden)
        for number in chosen.unique().tolist():
            (tokens, places), (gate, up, down) = torch.where(chosen == number), self.experts[number]
            result = down(self.activation(gate(hidden[tokens])) * up(hidden[tokens])) * weights[tokens, places, None]
            output.index_add_(0, tokens, result.to(output.dtype))
        return output

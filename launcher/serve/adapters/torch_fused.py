"""Llama's layer in half as many operators as transformers takes. Starting them is much of a decode step's time.

The matrices that get the same input are joined into one, and queries and keys are rotated together.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from launcher.contract.checkpoint import Checkpoint, in_layer
from launcher.serve.adapters.torch_attention import Batch, attend_tokens
from launcher.serve.adapters.torch_kernels import Packed
from launcher.serve.adapters.torch_quantised import PackedLinear
from launcher.serve.architectures import TORCH_FUSED

Read = Callable[[str], Any]  # from a path in the layer to its tensor or its `Packed` matrix, on the device


class FusedLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any, read: Read) -> None:
        """`original` is transformers' layer, which needs no weights."""
        super().__init__()
        attention, config = original.self_attn, original.self_attn.config
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._width, self._epsilon, self._activation = attention.head_dim, config.rms_norm_eps, original.mlp.act_fn
        window = getattr(config if config.model_type == "mistral" else attention, "sliding_window", None)
        self._how = {"scaling": attention.scaling, "sliding_window": window}

        def joined(*paths: str) -> Any:
            biased = original.get_submodule(paths[0]).bias is not None
            return _join([read(f"{path}.weight") for path in paths], [read(f"{path}.bias") for path in paths if biased])

        self.qkv = joined("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.out = joined("self_attn.o_proj")
        self.gate_up = joined("mlp.gate_proj", "mlp.up_proj")
        self.down = joined("mlp.down_proj")
        self.register_buffer("first_norm", read("input_layernorm.weight"))
        self.register_buffer("second_norm", read("post_attention_layernorm.weight"))
        norms = [read(f"self_attn.{name}.weight") for name in ("q_norm", "k_norm") if hasattr(attention, name)]
        by_head = [norm.expand(count, -1) for norm, count in zip(norms, self._heads, strict=False)]
        self.register_buffer("head_norm", torch.cat(by_head) if by_head else None)

    def forward(self, hidden_states: Any, *, position_embeddings: Any, ddpctl_batch: Batch, **unused: Any) -> Any:
        hidden, (queries, keys), (cosines, sines) = hidden_states[0], self._heads, position_embeddings
        count, size = hidden.shape
        heads = self.qkv(torch.rms_norm(hidden, (size,), self.first_norm, self._epsilon))
        rotating, values = heads.view(count, -1, self._width).split_with_sizes((queries + keys, keys), 1)
        if self.head_norm is not None:
            rotating = torch.rms_norm(rotating, (self._width,), None, self._epsilon) * self.head_norm
        halves = rotating.view(count, queries + keys, 2, -1)
        rotated = torch.addcmul(halves * cosines, halves.flip(2), sines).flatten(2)
        turned = rotated.split_with_sizes(self._heads, 1)
        attended = attend_tokens(self, turned[0], turned[1], values, ddpctl_batch, self._how)
        hidden = hidden + self.out(attended.reshape(count, -1))
        gate, up = self.gate_up(torch.rms_norm(hidden, (size,), self.second_norm, self._epsilon)).chunk(2, 1)
        return (hidden + self.down(self._activation(gate) * up))[None]


class _SideBySide(torch.nn.ModuleList):  # type: ignore[misc]
    def forward(self, inputs: Any) -> Any:
        return torch.cat([linear(inputs) for linear in self], 1)


def can_fuse(checkpoint: Checkpoint, originals: Mapping[int, Any]) -> bool:
    """If a weight is missing or has other rows than the settings say, transformers loads the layers and reports it."""
    rows = {in_layer(tensor.name): tensor.shape[:1] for tensor in checkpoint.tensors}
    return checkpoint.architecture in TORCH_FUSED and all(
        rows.get((number, path)) == tuple(weight.shape[:1])
        for number, layer in originals.items()
        for path, weight in layer.named_parameters()
    )


def share_rotation(model: Any) -> None:
    """Has the model hand its layers the cosines and sines by half of a head, with the signs of the rotation."""

    def reshape(module: Any, args: Any, output: Any) -> tuple[Any, Any]:
        cosines, sines = (one[0, :, None].unflatten(2, (2, -1)) for one in output)
        return cosines, torch.stack([-sines[:, :, 0], sines[:, :, 1]], 2)

    model.base_model.rotary_emb.register_forward_hook(reshape)


def _join(matrices: Sequence[Any], biases: Sequence[Any]) -> Any:
    kinds = {(one.bits, one.scales.shape[1]) if isinstance(one, Packed) else None for one in matrices}
    if len(kinds) > 1:
        return _SideBySide(_join([one], biases[index : index + 1]) for index, one in enumerate(matrices))
    bias = torch.nn.Parameter(torch.cat(biases), requires_grad=False) if biases else None
    if isinstance(matrices[0], Packed):
        parts = (torch.cat([one[field] for one in matrices]) for field in range(3))
        return PackedLinear(bias).fill(Packed._make([*parts, matrices[0].bits]))
    linear = torch.nn.Linear(1, 1, device="meta")
    linear.weight, linear.bias = torch.nn.Parameter(torch.cat(matrices), requires_grad=False), bias
    return linear

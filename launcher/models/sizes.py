"""How much memory a model's parts take once they are loaded."""

from collections import Counter

from launcher.contract.checkpoint import EMBEDDING, HEAD, SHARED, Checkpoint, in_layer, layer_part
from launcher.plan.layers import Sizes

_WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2}


def measure(checkpoint: Checkpoint, dtype: str) -> Sizes:
    width = _WIDTHS[dtype]
    parts: Counter[str | None] = Counter()
    for tensor in checkpoint.tensors:
        converted = tensor.dtype in ("F64", "F32", "BF16", "F16")  # quantised weights stay as they are
        parts[checkpoint.part_of(tensor.name)] += tensor.elements * width if converted else tensor.size
    return Sizes(
        layers=tuple(parts[layer_part(number)] for number in range(checkpoint.layers)),
        embedding=parts[EMBEDDING],
        head=parts[HEAD] or parts[EMBEDDING],
        shared=parts[SHARED],
        cache=_cached_numbers(checkpoint) * width,
        active=_active_share(checkpoint),
    )


def _active_share(checkpoint: Checkpoint) -> float:
    experts = checkpoint.setting("num_experts", "num_local_experts", "n_routed_experts")
    in_layers = [tensor for tensor in checkpoint.tensors if in_layer(tensor.name)]
    routed = sum(tensor.size for tensor in in_layers if {"experts", "switch_mlp"} & set(tensor.name.split(".")))
    if not experts or not routed:
        return 1.0
    idle = 1 - (checkpoint.setting("num_experts_per_tok") or experts) / experts
    return float(1 - idle * routed / sum(tensor.size for tensor in in_layers))


def _cached_numbers(checkpoint: Checkpoint) -> int:
    """For a layer of full attention. Others keep no more."""
    setting = checkpoint.setting
    heads = setting("num_attention_heads", "n_head") or 1
    if setting("v_head_dim"):
        return int(heads * sum(setting(name) or 0 for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")))
    width = setting("head_dim") or (setting("hidden_size", "n_embd", "n_embed") or 0) // heads
    return int(2 * (setting("num_key_value_heads") or heads) * width)

"""What a conversion makes of a checkpoint. The controller plans with this, so it needs only the standard library.

In MLX's format a matrix `X.weight` holds its integers packed into uint32, the first in the lowest bits. `X.scales` and
`X.biases` have one number for each group of a row's integers, and a weight is `integer * scale + bias`.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from launcher.contract.checkpoint import SHARED, Checkpoint, Quantize, Tensor
from launcher.contract.errors import Finding, Refused
from launcher.serve.weights.lora import Lora

CONVERTED = "converted_by_ddpctl"  # in config.json: its tensors keep the names that transformers gives them
FLOATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
GROUP_SIZES = (32, 64, 128)

_BITS = {"int4": 4, "int8": 8}
# Routers are small, and an error in one sends a token to another expert.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)\.weight$")
_FOREIGN_PARTS = (".qzeros", ".g_idx", ".scales")


class Recipe(NamedTuple):
    quantize: Quantize | None = None
    lora: Lora | None = None

    def changes(self, checkpoint: Checkpoint) -> bool:
        return bool(self.quantize or self.lora or foreign_format(checkpoint))


class Packing(NamedTuple):
    bits: int
    group_size: int


def foreign_format(checkpoint: Checkpoint) -> str | None:
    """Returns "awq" or "gptq" for such a checkpoint."""
    method = (checkpoint.setting("quantization_config") or {}).get("quant_method")
    return method if method in ("awq", "gptq") and not checkpoint.setting("quantization") else None


def packings(checkpoint: Checkpoint) -> dict[str, Packing]:
    """Lists the matrices that are in MLX's format, by their names without `.weight`."""
    settings, shapes = checkpoint.setting("quantization"), {tensor.name: tensor.shape for tensor in checkpoint.tensors}
    found = {}
    for stem in (name.removesuffix(".scales") for name in shapes if settings and name.endswith(".scales")):
        group_size = (settings[stem] if isinstance(settings.get(stem), dict) else settings).get("group_size", 64)
        columns = shapes[f"{stem}.scales"][-1] * group_size
        found[stem] = Packing(shapes[f"{stem}.weight"][-1] * 32 // columns, group_size)
    return found


def converted(checkpoint: Checkpoint, recipe: Recipe) -> Checkpoint:
    """Lists the settings and tensors that the conversion gives. Raises if it cannot be made."""
    if not recipe.changes(checkpoint):
        return checkpoint
    _check(checkpoint, recipe)
    config, tensors = dict(checkpoint.config), list(checkpoint.tensors)
    if foreign_format(checkpoint):
        packing = Packing(4, checkpoint.setting("quantization_config")["group_size"])
        tensors, config = list(_from_foreign(checkpoint, packing)), _with_packing(config, packing)
    elif recipe.quantize:
        chosen = {tensor.name: tensor.shape[1] for tensor in tensors if _is_worth_packing(checkpoint, tensor)}
        packing = Packing(_BITS[recipe.quantize], 32 if any(columns % 64 for columns in chosen.values()) else 64)
        tensors = [
            new
            for tensor in tensors
            for new in (_packed(checkpoint, tensor.name, tensor.shape, packing) if tensor.name in chosen else [tensor])
        ]
        config = _with_packing(config, packing)
    result = Checkpoint(config, tuple(tensors))
    return _with_lora(result, recipe.lora, widen=not recipe.quantize) if recipe.lora else result


def _check(checkpoint: Checkpoint, recipe: Recipe) -> None:
    settings = checkpoint.setting("quantization", "quantization_config")
    if recipe.quantize and settings:
        raise Refused(Finding("the model is quantised already", "remove `quantize`, or choose the unquantised model"))
    if foreign_format(checkpoint):
        readable = (
            settings.get("bits") == 4
            and settings.get("group_size") in GROUP_SIZES
            and not (settings.get("desc_act") and not settings.get("static_groups"))
            and (foreign_format(checkpoint) == "gptq" or str(settings.get("version", "gemm")).lower() == "gemm")
            and settings.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2", "gemm")
        )
        if not readable:
            problem = "an AWQ or GPTQ model must have 4 bits, groups of 32, 64 or 128, the usual layout and no desc_act"
            raise Refused(Finding(problem, 'choose another, or the unquantised model with quantize = "int4"'))
    elif settings and (not checkpoint.setting("quantization") or settings.get("mode", "affine") != "affine"):
        raise Refused(Finding("an adapter cannot be merged into this kind of quantised model", "choose another model"))


def _is_worth_packing(checkpoint: Checkpoint, tensor: Tensor) -> bool:
    is_matrix = tensor.name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in FLOATS.values()
    is_large = checkpoint.part_of(tensor.name) not in (None, SHARED) and not _ROUTER.search(tensor.name)
    return is_matrix and is_large and tensor.shape[1] % 32 == 0


def _from_foreign(checkpoint: Checkpoint, packing: Packing) -> Iterator[Tensor]:
    for tensor in checkpoint.tensors:
        if tensor.name.endswith(".qweight"):
            inputs, outputs = tensor.shape
            shape = (outputs * 8, inputs) if foreign_format(checkpoint) == "awq" else (outputs, inputs * 8)
            yield from _packed(checkpoint, tensor.name.removesuffix("qweight") + "weight", shape, packing)
        elif not tensor.name.endswith(_FOREIGN_PARTS):
            yield tensor


def _packed(checkpoint: Checkpoint, name: str, shape: tuple[int, ...], packing: Packing) -> list[Tensor]:
    stem, (rows, columns), floats = name.removesuffix(".weight"), shape, FLOATS[checkpoint.dtype]
    groups = (rows, columns // packing.group_size)
    size = math.prod(groups) * (4 if floats == "F32" else 2)
    weight = Tensor(name, "U32", (rows, columns * packing.bits // 32), rows * columns * packing.bits // 8, "")
    return [weight, *(Tensor(f"{stem}.{part}", floats, groups, size, "") for part in ("scales", "biases"))]


def _with_packing(config: dict[str, Any], packing: Packing) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    return {**kept, "quantization": packing._asdict(), CONVERTED: True}


def _with_lora(checkpoint: Checkpoint, lora: Lora, *, widen: bool) -> Checkpoint:
    """With `widen`, a packed matrix that the adapter changes gets 8 bits: rounding to 4 again would lose the change."""
    tensors, packed = {tensor.name: tensor for tensor in checkpoint.tensors}, packings(checkpoint)
    settings = dict(checkpoint.setting("quantization") or {})
    for stem, update in lora.updates.items():
        tensor, packing = tensors.get(f"{stem}.weight"), packed.get(stem)
        shape = tensor and (*tensor.shape[:-1], tensor.shape[-1] * (32 // packing.bits if packing else 1))
        if shape != update.shape or (packing and packing.bits not in _BITS.values()):
            problem = f"the adapter changes {stem}, and the model has no such matrix of that size"
            raise Refused(Finding(problem, "set `model` to the one that the adapter was trained on"))
        if packing and widen:
            wide = packing._replace(bits=8)
            tensors.update({new.name: new for new in _packed(checkpoint, f"{stem}.weight", update.shape, wide)})
            settings[stem] = wide._asdict()
    config = {**checkpoint.config, "quantization": settings} if settings else checkpoint.config
    return Checkpoint(config, tuple(tensors.values()))

"""A PEFT LoRA folder, as far as its settings and its header tell. It needs only the standard library."""

import math
import os
import re
from typing import Any, NamedTuple

from launcher.contract.checkpoint import Tensor, read_header, read_json
from launcher.contract.errors import Finding, Refused

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")


class Update(NamedTuple):
    """What is added to one matrix: `scale * up @ down`, or its transpose."""

    down: Tensor
    up: Tensor
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.up.shape[0], self.down.shape[-1]
        return (columns, rows) if self.transposed else (rows, columns)


class Lora(NamedTuple):
    folder: str
    updates: dict[str, Update]  # by the matrix's name without `.weight`


def read_lora(folder: str) -> Lora:
    remedy = f"`adapter` is a folder with {SETTINGS} and {WEIGHTS}, as PEFT saves a LoRA"
    try:
        settings = read_json(os.path.join(folder, SETTINGS))
        tensors = {tensor.name: tensor for tensor in read_header(folder, WEIGHTS)}
        found = {name: _FACTOR.fullmatch(name) for name in tensors}
        others = [name for name in _VARIANTS if settings.get(name)] + [name for name in found if not found[name]]
        if others or settings.get("peft_type") != "LORA":
            problem = f"the adapter is not a plain LoRA: it has {others[0] if others else settings.get('peft_type')}"
            raise Refused(Finding(problem, "merge it with PEFT's merge_and_unload, and serve the result"))
        return Lora(folder, {match[1]: _update(match[1], tensors, settings) for match in found.values() if match})
    except (OSError, ValueError, LookupError, TypeError, re.error) as error:
        raise Refused(Finding(f"cannot read the adapter in {folder}: {error}", remedy)) from None


def _update(stem: str, tensors: dict[str, Tensor], settings: dict[str, Any]) -> Update:
    down, up = (tensors[f"base_model.model.{stem}.lora_{letter}.weight"] for letter in "AB")
    patterns, rank = settings.get("alpha_pattern") or {}, down.shape[0]
    alpha = next((patterns[key] for key in patterns if re.fullmatch(rf"(.*\.)?({key})", stem)), settings["lora_alpha"])
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return Update(down, up, scale, bool(settings.get("fan_in_fan_out")))

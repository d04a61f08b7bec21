"""A model's folder, as far as its configuration and its safetensors headers tell. No weights are read."""

import json
import math
import os
import re
import struct
from typing import Any, NamedTuple, Optional

# A host that was sent only some tensors finds the list of all of them here.
MANIFEST = "ddpctl-tensors.json"
# Everything but the weights that a server reads: settings, tokenizer and chat template.
MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)

EMBEDDING, HEAD, SHARED = "embedding", "head", "shared"
NOT_TEXT = ("vision_tower", "vision_model", "visual", "multi_modal_projector", "mtp")

_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|embed_in|embeddings)\.\w+$")
_HEAD = re.compile(r"(?:^|\.)(?:lm_head|embed_out)\.\w+$")
_LARGEST_HEADER = 100_000_000  # the format's own limit


class Tensor(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it: F32, BF16, U32...
    shape: tuple[int, ...]
    size: int
    file: str
    offset: int = 0  # from the start of the file

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    tensors: tuple[Tensor, ...]

    @property
    def architecture(self) -> str:
        return str(self.config.get("model_type"))

    def setting(self, *names: str) -> Any:
        """The first of these settings that the language model has. Architectures spell them differently."""
        for config in (self.config.get("text_config") or {}, self.config):
            for name in names:
                if config.get(name) is not None:
                    return config[name]
        return None

    @property
    def layers(self) -> int:
        return int(self.setting("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 0)

    @property
    def dtype(self) -> str:
        """The type in which most of the floating-point weights are stored."""
        names = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
        return names[max(names, key=lambda code: sum(t.size for t in self.tensors if t.dtype == code))]

    def part_of(self, name: str) -> Optional[str]:
        """The piece of the model that a tensor travels with, or None if generating text does not use it."""
        if any(word in NOT_TEXT for word in name.split(".")):
            return None
        layer = _LAYER.search(name)
        if layer:
            return layer_part(int(layer[1])) if int(layer[1]) < self.layers else None
        if _EMBEDDING.search(name):
            return EMBEDDING
        return HEAD if _HEAD.search(name) else SHARED

    def parts_for(self, layers: range) -> set[str]:
        parts = {SHARED, *map(layer_part, layers)}
        if layers.start == 0:
            parts.add(EMBEDDING)
        if layers.stop == self.layers:
            parts.add(HEAD)
            has_head = any(_HEAD.search(tensor.name) for tensor in self.tensors)
            if not has_head or self.setting("tie_word_embeddings") is not False:
                parts.add(EMBEDDING)
        return parts

    def tensors_for(self, layers: range) -> list[Tensor]:
        parts = self.parts_for(layers)
        return [tensor for tensor in self.tensors if self.part_of(tensor.name) in parts]


def layer_part(number: int) -> str:
    return f"layer-{number:03}"


def read_checkpoint(folder: str) -> Checkpoint:
    """Raises OSError or ValueError if the folder holds no whole model."""
    config = read_json(os.path.join(folder, "config.json"))
    manifest = os.path.join(folder, MANIFEST)
    if os.path.exists(manifest):
        listed = [Tensor(*fields) for fields in read_json(manifest)["tensors"]]
        return Checkpoint(config, tuple(tensor._replace(shape=tuple(tensor.shape)) for tensor in listed))
    return Checkpoint(config, tuple(t for file in weight_files(folder) for t in _read_header(folder, file)))


def weight_files(folder: str) -> list[str]:
    index = os.path.join(folder, "model.safetensors.index.json")
    if not os.path.exists(index):
        return ["model.safetensors"]
    files = sorted(set(read_json(index).get("weight_map", {}).values()))
    if not files or any(os.path.basename(file) != file for file in files):
        raise ValueError("model.safetensors.index.json must name files in its own folder")
    return files


def read_json(path: str) -> dict[str, Any]:
    with open(path, encoding="utf-8-sig") as file:
        try:
            data = json.load(file)
        except ValueError as error:
            raise ValueError(f"{os.path.basename(path)} is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise ValueError(f"{os.path.basename(path)} does not hold a JSON object")
    return data


def _read_header(folder: str, name: str) -> list[Tensor]:
    with open(os.path.join(folder, name), "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8).ljust(8, b"\xff"))
        try:
            header = json.loads(file.read(length if length <= _LARGEST_HEADER else 0))
            header.pop("__metadata__", None)
            tensors = []
            for key, entry in header.items():
                begin, end = entry["data_offsets"]
                tensors.append(
                    Tensor(key, entry["dtype"], tuple(entry["shape"]), end - begin, name, 8 + length + begin)
                )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(f"{name} is not a safetensors file (a Git LFS pointer, perhaps)") from None
        if any(tensor.offset + tensor.size > os.fstat(file.fileno()).st_size for tensor in tensors):
            raise ValueError(f"{name} is cut short")
    return tensors

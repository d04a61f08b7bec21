"""A model's folder, as far as its configuration and its safetensors headers tell. No weights are read."""

import fnmatch
import json
import math
import os
import re
import struct
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, Optional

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

EngineName = Literal["torch", "mlx"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]  # "auto" is the type that the weights are stored in
Quantize = Literal["int8", "int4"]
Speculation = Literal["ngram", "off"]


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
    def dtype(self) -> Dtype:
        """The type in which most of the floating-point weights are stored."""
        names: dict[str, Dtype] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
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

    def by_part(self) -> dict[str, list[Tensor]]:
        parts: dict[str, list[Tensor]] = {}
        for tensor in self.tensors:
            if part := self.part_of(tensor.name):
                parts.setdefault(part, []).append(tensor)
        return parts

    def tensors_for(self, layers: range) -> list[Tensor]:
        parts = self.parts_for(layers)
        return [tensor for tensor in self.tensors if self.part_of(tensor.name) in parts]


def layer_part(number: int) -> str:
    return f"layer-{number:03}"


def part_file(part: str) -> str:
    return f"model-{part}.safetensors"


def in_layer(name: str) -> Optional[tuple[int, str]]:
    """Splits a name into its layer's number and its path in that layer."""
    layer = _LAYER.search(name)
    return (int(layer[1]), name[layer.end() :]) if layer else None


def lay_out(file: str, tensors: list[Tensor]) -> tuple[bytes, list[Tensor]]:
    """Returns the header of a safetensors file, and its tensors in their order and with their places there."""
    # Widest type first, so that every tensor stays aligned.
    tensors = sorted(tensors, key=lambda tensor: (-tensor.size // max(tensor.elements, 1), tensor.name))
    header, starts = {}, [0]
    for tensor in tensors:
        starts.append(starts[-1] + tensor.size)
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": starts[-2:]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    return head, [tensor._replace(file=file, offset=len(head) + start) for tensor, start in zip(tensors, starts)]


def small_files(folder: str) -> list[str]:
    """Lists the paths of a model's settings and tokenizer."""
    names = (name for name in os.listdir(folder) if any(fnmatch.fnmatch(name, pattern) for pattern in MODEL_FILES))
    paths = (os.path.join(folder, name) for name in names if not name.endswith(".index.json"))
    return sorted(path for path in paths if os.path.isfile(path))


def read_checkpoint(folder: str) -> Checkpoint:
    """Raises OSError or ValueError if the folder holds no whole model."""
    config = read_json(os.path.join(folder, "config.json"))
    manifest = os.path.join(folder, MANIFEST)
    if os.path.exists(manifest):
        listed = [Tensor(*fields) for fields in read_json(manifest)["tensors"]]
        return Checkpoint(config, tuple(tensor._replace(shape=tuple(tensor.shape)) for tensor in listed))
    return Checkpoint(config, tuple(t for file in weight_files(folder) for t in read_header(folder, file)))


def adapter_remedy(folder: str) -> Optional[str]:
    """Says how to serve a folder that holds a PEFT adapter in place of a model."""
    if not os.path.exists(os.path.join(folder, "adapter_config.json")):
        return None
    return "it is a LoRA adapter: under [serve], set `adapter` to it, and `model` to the model that it was trained on"


def weight_files(folder: str, present: Optional[Collection[str]] = None) -> list[str]:
    """Lists the files of a model's weights. `present` is its repository's files, if the folder has only some of them.

    Some converters copy the original's index, which names other shards than they write. mlx-lm never reads the index,
    so such models are in use.
    """
    present = os.listdir(folder) if present is None else present
    indexed = _indexed_files(folder)
    return indexed if all(file in present for file in indexed) else _whole_set(present) or indexed


def _whole_set(present: Collection[str]) -> list[str]:
    """Finds the weights by their names alone, if exactly one set of them is there with no shard missing."""
    counts = {found[1] for name in present if (found := re.fullmatch(r"model-\d+-of-(\d{5})\.safetensors", name))}
    sets = [[f"model-{shard + 1:05}-of-{count}.safetensors" for shard in range(int(count))] for count in counts]
    whole = [files for files in (["model.safetensors"], *sets) if files and all(file in present for file in files)]
    return whole[0] if len(whole) == 1 else []


def _indexed_files(folder: str) -> list[str]:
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


def read_header(folder: str, name: str) -> list[Tensor]:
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

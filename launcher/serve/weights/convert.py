"""Writing a converted model into a cache, a file for each part, so that a stage can convert only its own."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import constants

from launcher.contract.checkpoint import (
    MANIFEST,
    Checkpoint,
    Tensor,
    lay_out,
    part_file,
    small_files,
)
from launcher.contract.errors import Finding, Refused
from launcher.serve.weights import affine
from launcher.serve.weights.affine import Affine, Array
from launcher.serve.weights.lora import SETTINGS, WEIGHTS
from launcher.serve.weights.recipe import Recipe, converted, foreign_format, packings

_VERSION = 1  # of the arithmetic; a new one converts again
_ROWS_AT_ONCE = 4096


def convert(
    folder: str, checkpoint: Checkpoint, recipe: Recipe, layers: range, report: Callable[[int, int], None]
) -> Path:
    """Returns a folder that has the converted `layers`. `report` gets the bytes done, and their total."""
    result, parts = converted(checkpoint, recipe), sorted(checkpoint.parts_for(layers))
    target, source = converted_folder(folder, checkpoint, recipe), _Source(folder, checkpoint, recipe, result)
    files = {part: lay_out(part_file(part), tensors) for part, tensors in result.by_part().items()}
    try:
        target.mkdir(parents=True, exist_ok=True)
        missing = [part for part in parts if part in files and not (target / part_file(part)).exists()]
        done, total = 0, sum(tensor.size for part in missing for tensor in files[part][1])
        for part in missing:
            head, tensors = files[part]
            _write(target / part_file(part), [head], source.contents(tensors))
            done += sum(tensor.size for tensor in tensors)
            report(done, total)
        for path in map(Path, small_files(folder)):
            content = json.dumps(result.config).encode() if path.name == "config.json" else path.read_bytes()
            _write_once(target / path.name, content)
        listed = [tensor for _, tensors in files.values() for tensor in tensors]
        _write_once(target / MANIFEST, json.dumps({"tensors": listed}).encode())
    except OSError as error:
        remedy = "free some disk space, or set HF_HOME to a folder on another disk"
        raise Refused(Finding(f"cannot convert the model: {error}", remedy)) from None
    return target


def converted_folder(folder: str, checkpoint: Checkpoint, recipe: Recipe) -> Path:
    """Names the conversion's folder, which need not exist yet. It changes whenever the model or the adapter does."""
    model, cache = Path(folder).resolve(), Path(constants.HF_HUB_CACHE).resolve()
    # A snapshot in the hub's cache has its revision in its path, and may not have its weights yet.
    files = {*map(Path, small_files(folder)), *(model / tensor.file for tensor in checkpoint.tensors if tensor.file)}
    paths = [] if model.is_relative_to(cache) else list(files)
    paths += [Path(recipe.lora.folder, name).resolve() for name in (SETTINGS, WEIGHTS)] if recipe.lora else []
    stamps = sorted((str(path), os.path.getsize(path), os.path.getmtime(path)) for path in paths)
    name = hashlib.sha256(repr((_VERSION, str(model), recipe.quantize, stamps)).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE, "ddpctl", name)


def _write_once(path: Path, content: bytes) -> None:
    if not path.exists():
        _write(path, [content])


def _write(path: Path, *contents: Iterable[Any]) -> None:
    unfinished = path.with_name(f".{os.urandom(6).hex()}.part")  # several stages may write the same file
    try:
        with unfinished.open("wb") as file:
            for pieces in contents:
                file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class _Source:
    """Makes the converted model's tensors from the original's."""

    def __init__(self, folder: str, checkpoint: Checkpoint, recipe: Recipe, result: Checkpoint) -> None:
        self._folder, self._checkpoint, self._lora = folder, checkpoint, recipe.lora
        self._updates = recipe.lora.updates if recipe.lora else {}
        self._tensors = {tensor.name: tensor for tensor in checkpoint.tensors}
        self._packed_before, self._packed_after = packings(checkpoint), packings(result)
        self._types = {tensor.name: tensor.dtype for tensor in result.tensors}

    def contents(self, tensors: Iterable[Tensor]) -> Iterator[Any]:
        made: dict[str, Array] = {}
        for tensor in tensors:
            stem, _, ending = tensor.name.rpartition(".")
            newly_packed = stem in self._packed_after and stem not in self._packed_before
            if ending == "bias" or not (newly_packed or stem in self._updates):
                yield np.fromfile(self._path(tensor), np.uint8, tensor.size, offset=self._tensors[tensor.name].offset)
                continue
            if tensor.name not in made:
                made.update(self._convert(stem))
            yield affine.encode(made.pop(tensor.name), tensor.dtype)

    def _convert(self, stem: str) -> dict[str, Array]:
        weight = self._weight(stem)
        if self._lora and (update := self._updates.get(stem)):
            up, down = (affine.read(self._lora.folder, tensor) for tensor in (update.up, update.down))
            change = np.float32(update.scale) * up @ down
            weight = (weight.matrix() if isinstance(weight, Affine) else weight) + (
                change.T if update.transposed else change
            )
        if not isinstance(weight, Affine):
            if stem not in self._packed_after:
                return {f"{stem}.weight": weight}
            how = (*self._packed_after[stem], self._types[f"{stem}.scales"])
            pieces = [affine.quantise(rows, *how) for rows in np.array_split(weight, len(weight) // _ROWS_AT_ONCE + 1)]
            weight = Affine(*map(np.concatenate, zip(*pieces, strict=True)))
        packed = affine.pack(weight.integers, self._packed_after[stem].bits)
        return {f"{stem}.weight": packed, f"{stem}.scales": weight.scales, f"{stem}.biases": weight.biases}

    def _weight(self, stem: str) -> Array | Affine:
        def read(ending: str) -> Array:
            return affine.read(self._folder, self._tensors[f"{stem}.{ending}"])

        if stem in self._packed_before:
            return Affine(affine.unpack(read("weight"), self._packed_before[stem].bits), read("scales"), read("biases"))
        if f"{stem}.qweight" not in self._tensors:
            return read("weight")
        parts = read("qweight"), read("qzeros"), read("scales")
        if foreign_format(self._checkpoint) == "awq":
            return affine.from_awq(*parts)
        if f"{stem}.g_idx" in self._tensors and (np.diff(read("g_idx").astype(np.int64)) < 0).any():
            raise Refused(Finding(f"the columns of {stem} are reordered (desc_act)", "choose a model without that"))
        version = self._checkpoint.setting("quantization_config").get("checkpoint_format")
        return affine.from_gptq(*parts, second_version=version == "gptq_v2")

    def _path(self, tensor: Tensor) -> str:
        return os.path.join(self._folder, self._tensors[tensor.name].file)

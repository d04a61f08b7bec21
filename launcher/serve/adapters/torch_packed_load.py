"""Giving a checkpoint's packed matrices their places in a transformers model."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from launcher.contract.checkpoint import EMBEDDING, HEAD, Checkpoint, in_layer
from launcher.serve.adapters.torch_kernels import Packed
from launcher.serve.adapters.torch_quantised import PackedEmbedding, PackedExperts, PackedLinear
from launcher.serve.weights.recipe import packings

# MLX stacks a layer's experts. transformers' checkpoints have each one apart.
_EXPERT = re.compile(r"\.(?:switch_mlp|experts\.(\d+))\.(gate_proj|up_proj|down_proj|w1|w3|w2)$")
_ROLES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1, "down_proj": 2, "w2": 2}
_ENDINGS = ("weight", "scales", "biases")


class PackedWeights:
    def __init__(
        self, checkpoint: Checkpoint, layers: range, weights: Mapping[str, Any], dtype: Any, device: str
    ) -> None:
        """`weights` are the stage's tensors, not yet read."""
        self._checkpoint, self._layers, self._weights = checkpoint, layers, weights
        self._dtype, self._device = dtype, device
        self._bits = {stem: one.bits for stem, one in packings(checkpoint).items() if f"{stem}.scales" in weights}
        self._places: list[tuple[Any, str]] = []
        self._experts: dict[Any, list[tuple[re.Match[str], str]]] = {}
        self._unplaced = set(self._bits)
        self._aside: dict[tuple[int, str], str] = {}

    def set_layers_aside(self) -> None:
        """Leaves the layers' tensors to `read_aside`. Call it before the methods below."""
        self._aside = {place: name for name in self._weights if (place := in_layer(name))}
        self._unplaced = {stem for stem in self._unplaced if not in_layer(stem)}

    def read_aside(self, layer: int, path: str) -> Any:
        name = self._aside[layer, path]
        stem = name.removesuffix(".weight")
        return self._read(stem) if stem in self._bits else self._weights[name][...].to(self._device, self._dtype)

    def replace_modules(self, model: Any, stack: Any, replace: Callable[[Any, Any], None]) -> None:
        """Puts an empty packed module in the place of each one that would get a packed matrix."""
        ends = {self._checkpoint.part_of(f"{stem}.weight"): stem for stem in self._bits}
        tied = "weight" not in self._head_tensors()
        head = ends.get(HEAD) or (ends.get(EMBEDDING) if tied else None)
        if head and self._layers.stop == self._checkpoint.layers:
            replace(model.get_output_embeddings(), self._place(PackedLinear(model.get_output_embeddings().bias), head))
        if EMBEDDING in ends:
            embedding = PackedEmbedding(model.get_input_embeddings(), self._dtype)
            replace(model.get_input_embeddings(), embedding)
            self._unplaced.discard(ends[EMBEDDING])
            if self._layers.start == 0:
                self._place(embedding, ends[EMBEDDING])
        for stem in sorted(self._unplaced):
            if found := in_layer(stem):
                self._replace_in_layer(stack[found[0]], found[1], stem)

    def plain_weights(self) -> dict[str, Any]:
        """Returns the other tensors. A packed matrix that has no packed module, such as a router's, is unpacked."""
        taken = {*self._aside.values(), *(f"{stem}.{ending}" for stem in self._bits for ending in _ENDINGS)}
        plain = {name: tensor for name, tensor in self._weights.items() if name not in taken}
        return plain | {f"{stem}.weight": self._read(stem).matrix() for stem in self._unplaced}

    def fill(self) -> None:
        for module, stem in self._places:
            module.fill(self._read(stem))
        for module, stems in self._experts.items():
            experts: dict[int, dict[int, Packed]] = {}
            for found, stem in stems:
                weight = self._read(stem)
                own = {int(found[1]): weight} if found[1] else {i: weight.rows(i) for i in range(len(weight.data))}
                for number, matrix in own.items():
                    experts.setdefault(number, {})[_ROLES[found[2]]] = matrix
            module.fill([[experts[number][role] for role in range(3)] for number in range(len(experts))])

    def _replace_in_layer(self, layer: Any, path: str, stem: str) -> None:
        modules = dict(layer.named_modules())
        if expert := _EXPERT.search(stem):
            name = next(name for name in modules if name.endswith(".experts"))
            if not isinstance(modules[name], PackedExperts):
                layer.set_submodule(name, PackedExperts(modules[name]))
            self._experts.setdefault(layer.get_submodule(name), []).append((expert, stem))
            self._unplaced.discard(stem)
        elif isinstance(modules.get(path), torch.nn.Linear):
            layer.set_submodule(path, self._place(PackedLinear(modules[path].bias), stem))

    def _place(self, module: Any, stem: str) -> Any:
        self._places.append((module, stem))
        self._unplaced.discard(stem)
        return module

    def _head_tensors(self) -> set[str]:
        return {name.rpartition(".")[2] for name in self._weights if self._checkpoint.part_of(name) == HEAD}

    def _read(self, stem: str) -> Packed:
        data, scales, biases = (self._weights[f"{stem}.{ending}"][...] for ending in _ENDINGS)
        data, scales, biases = (one.to(self._device) for one in (data.view(torch.uint8), scales, biases))
        return Packed(data, scales, biases, self._bits[stem])

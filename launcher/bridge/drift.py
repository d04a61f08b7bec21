"""Finding DDP replicas that drift apart. They get equal gradients, but unlike devices round the update differently."""

from __future__ import annotations

import functools
import json
import sys
import threading
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .channel import memory_of, tensor_of
from .group import Group
from .mesh import Mesh
from .notes import Notes
from .streams import Frame

EARLY_STEPS, EVERY = (2, 10), 100
VALUES_PER_PARAMETER = 64
KEPT_STEPS = 4


class DriftWatch:
    """Before some optimizer steps, each rank sends rank 0 a sample of its weights. No rank waits for another."""

    def __init__(self, mesh: Mesh, notes: Notes) -> None:
        self._mesh, self._notes, self._lock = mesh, notes, threading.Lock()
        self._models: list[weakref.ref[Any]] = []
        self._steps = 0
        self._samples: dict[tuple[int, int], dict[int, torch.Tensor]] = {}  # by step and model, then by rank
        self._warned = False
        mesh.handlers["sample"] = self._on_sample

    def install(self) -> None:
        construct = DistributedDataParallel.__init__

        @functools.wraps(construct)
        def construct_and_watch(model: Any, *args: Any, **kwargs: Any) -> None:
            construct(model, *args, **kwargs)
            # Among fewer than all ranks, rank 0 may hold another part of the model.
            if isinstance(model.process_group, Group) and model.process_group.size() == len(self._mesh.layout.hosts):
                self._models.append(weakref.ref(model))

        DistributedDataParallel.__init__ = construct_and_watch
        register_optimizer_step_pre_hook(self._before_step)

    def _before_step(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._steps += 1
        if self._steps in EARLY_STEPS or self._steps % EVERY == 0:
            for number, reference in enumerate(self._models):
                if (model := reference()) is not None:
                    self._share(number, _sample(model))

    def _share(self, model: int, sample: torch.Tensor) -> None:
        if self._mesh.rank == 0:
            self._compare((self._steps, model), 0, sample)
        else:
            self._mesh.tell(0, "sample", json.dumps([self._steps, model]), memory_of(sample))

    def _on_sample(self, peer: int, frame: Frame) -> None:
        step, model = json.loads(frame.text)
        self._compare((step, model), peer, tensor_of(frame.data, torch.float32))

    def _compare(self, moment: tuple[int, int], rank: int, sample: torch.Tensor) -> None:
        with self._lock:
            samples = self._samples.setdefault(moment, {})
            samples[rank] = sample
            for old in [each for each in self._samples if each[0] < moment[0] - KEPT_STEPS * EVERY]:
                del self._samples[old]
            if len(samples) < len(self._mesh.layout.hosts):
                return
            ours = self._samples.pop(moment)[0]
        gaps = {
            peer: (theirs - ours).abs().nan_to_num(0.0)
            for peer, theirs in samples.items()
            if theirs.shape == ours.shape
        }
        drifted = {peer: gap.max().item() for peer, gap in gaps.items() if gap.any()}
        if drifted:
            line = (
                f"replicas have drifted apart: after {moment[0] - 1} optimizer step{'s' * (moment[0] != 2)}, weights of"
            )
            line += f" {self._mesh.names(sorted(drifted))} differ from rank 0's by up to {max(drifted.values()):.2g}"
            self._notes.put("drift", line)
            if not self._warned:
                self._warned = True
                print(f"ddpctl: warning: {line}", file=sys.stderr, flush=True)


def _sample(model: Any) -> torch.Tensor:
    parts = [torch.zeros(1, dtype=torch.float32, device="cpu")]
    for name, parameter in model.module.named_parameters():
        shared = name not in model.parameters_to_ignore and type(parameter) is torch.nn.Parameter
        if shared and parameter.requires_grad and parameter.is_floating_point():
            stride = parameter.numel() // VALUES_PER_PARAMETER | 1
            parts.append(parameter.detach().reshape(-1)[::stride].float().cpu())
    return torch.cat(parts)

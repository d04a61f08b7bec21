"""A stage on PyTorch."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import Finding, Refused
from launcher.serve.adapters.torch_general import GeneralRunner
from launcher.serve.adapters.torch_load import blank_embedding, load_layers
from launcher.serve.adapters.torch_model import CutModel
from launcher.serve.adapters.torch_paged import PagedRunner
from launcher.serve.adapters.torch_tuning import fuse_norms, limit_kernel_caches, pack_linear_layers
from launcher.serve.architectures import TORCH_BATCHED
from launcher.serve.step import Abilities, Copy, Hidden, Layout, Row


class TorchAdapter:
    def __init__(self, folder: str, checkpoint: Checkpoint, layers: range, dtype: str, device: str) -> None:
        self.device = _find_device(device)
        self._last = layers.stop == checkpoint.layers
        self._dtype = getattr(torch, dtype)
        if self.device.startswith("cuda:"):
            torch.cuda.set_device(self.device)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        limit_kernel_caches()
        model = load_layers(folder, checkpoint, layers, self._dtype, self.device)
        if layers.start > 0:
            blank_embedding(model)  # which a last stage has loaded only for its tied head
            model.get_input_embeddings().to(self._dtype)
        self._model = model.to(self.device)
        self._weights = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
        self._weights += sum(getattr(module, "packed_bytes", 0) for module in model.modules())
        paged = checkpoint.architecture in TORCH_BATCHED
        if paged:
            fuse_norms(model)
            if self.device == "cpu":
                pack_linear_layers(model)
        cut = CutModel(model, checkpoint, layers, self._dtype, self.device)
        with torch.inference_mode():
            self._runner = PagedRunner(cut) if paged else GeneralRunner(cut)
        self.abilities = self._abilities(paged)

    @property
    def memory(self) -> int:
        return int(self._weights + self._runner.memory)

    def reserve(self, layout: Layout) -> None:
        with torch.inference_mode():
            self._runner.reserve(layout)

    def copy(self, copy: Copy) -> None:
        with torch.inference_mode():
            self._runner.copy(copy)

    def release(self, sequence: int) -> None:
        self._runner.release(sequence)

    def run(self, rows: Sequence[Row], hidden: Hidden | None) -> Any:
        with torch.inference_mode():
            output = self._runner.run(rows, None if hidden is None else self._to_device(hidden))
            if self._last:  # on a CPU, NumPy samples several times faster than torch
                return output.float().numpy() if self.device == "cpu" else output.float()
            output = output.cpu()
            return (output.view(torch.uint16) if output.dtype == torch.bfloat16 else output).numpy()

    def _to_device(self, hidden: Hidden) -> Any:
        tensor = torch.from_numpy(hidden)
        return (tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor).to(self.device, self._dtype)

    def _abilities(self, paged: bool) -> Abilities:
        if not self.device.startswith("cuda"):
            return Abilities(paged, chunk=128 if self.device == "cpu" else 512)
        free, per_token = torch.cuda.mem_get_info()[0], self._runner.bytes_per_token
        room = free // 2 // per_token if per_token else None
        return Abilities(paged, 2048 if free > 4 * 2**30 else 512, room, flash=paged and self._dtype != torch.float32)


def _find_device(wanted: str) -> str:
    """Never takes the CPU in place of a GPU that was asked for, because the layers were placed for that GPU."""
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = next(kind for kind in usable if usable[kind]) if wanted == "auto" else wanted
    if not usable.get(device.partition(":")[0], True):
        problem = f"this stage was planned on a GPU, but torch {torch.__version__} cannot use {device}"
        raise Refused(Finding(problem, "run `ddpctl doctor`, or set `devices = []` to use the CPU"))
    return f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}" if device == "cuda" else device

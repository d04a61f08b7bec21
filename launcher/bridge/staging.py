"""Flat CPU tensors that stand in for a call's own, which may be on a GPU or have gaps.

Devices are used only by the thread that makes the call and the one that waits for it, because MPS does not bear two
threads at once. The transfer between those two moments overlaps whatever the script does meanwhile.
"""

from __future__ import annotations

from typing import Any

import torch


def is_usable_in_place(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_conj() and not tensor.is_neg()
    return bool(plain and tensor.is_cpu and tensor.is_contiguous())


class Stage:
    def __init__(self) -> None:
        self._copies_out: list[Any] = []  # CUDA events
        self._copies_back: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def has_copies_back(self) -> bool:
        return bool(self._copies_back)

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._flat(tensor, read=True, write=False)

    def output(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._flat(tensor, read=False, write=True)

    def in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._flat(tensor, read=True, write=True)

    def await_inputs(self) -> None:
        for event in self._copies_out:
            event.synchronize()

    def copy_back(self) -> None:
        while self._copies_back:
            tensor, copy = self._copies_back.pop()
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data.copy_(copy)

    def _flat(self, tensor: torch.Tensor, *, read: bool, write: bool) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            kind = "meta" if tensor.is_meta else tensor.dtype if tensor.is_quantized else tensor.layout
            raise NotImplementedError(f"ddpctl's bridge does not support {kind} tensors")
        if is_usable_in_place(tensor):
            # Through `data`, so that autograd sees no change, as with Gloo.
            return tensor.data.as_strided((tensor.numel(),), (1,))
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        if read:
            copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            if tensor.is_cuda:
                self._copies_out.append(torch.cuda.current_stream(tensor.device).record_event())
        if write:
            self._copies_back.append((tensor, copy))
        return copy.view(-1)

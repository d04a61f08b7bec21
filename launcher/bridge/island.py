"""The members of a group that can use Gloo or NCCL among themselves."""

from __future__ import annotations

import ctypes
import datetime
import time
from typing import Any

import torch
import torch.distributed as dist

from .channel import Channel
from .mesh import BridgeError, Wait
from .reductions import Reduction

POLL = 0.001
NEWS_WAIT = 1.0  # for the mesh to learn which rank it was that Gloo has lost
# What Gloo and NCCL both reduce, in every supported torch.
NATIVE_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)


class Island:
    def __init__(self, channel: Channel, store: Any, *, nccl: bool) -> None:
        self._channel, self._nccl = channel, nccl
        self._backends: dict[str, Any] = {}
        places = {rank: member for member, rank in enumerate(channel.ranks)}
        found = ([places[rank] for rank in ranks if rank in places] for ranks in channel.mesh.layout.islands)
        self._all = [members for members in found if members]
        self.members = next(members for members in self._all if channel.me in members)
        self._store = dist.PrefixStore(f"island {self.members[0]}", store)

    def leaders(self, root: int = 0) -> list[int]:
        """List one member of each island, starting with `root` for its own."""
        return [root, *(members[0] for members in self._all if root not in members)]

    def reduces_on_device(self, tensor: torch.Tensor, reduction: Reduction) -> bool:
        suits = tensor.is_contiguous() and reduction.name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")
        return self._nccl and tensor.is_cuda and suits and len(self.members) > 1

    def reduce_on_device(self, tensor: torch.Tensor, reduction: Reduction) -> None:
        """Queue the island's reduction on the caller's CUDA stream."""
        options = dist.AllreduceOptions()
        options.reduceOp = reduction.native
        self._device_backend.allreduce([tensor], options).wait()

    def reduce(self, flat: torch.Tensor, reduction: Reduction) -> None:
        if len(self.members) > 1:
            options = dist.AllreduceOptions()
            options.reduceOp = reduction.native
            self._await(self._gloo.allreduce([flat], options))

    def broadcast(self, flat: torch.Tensor, leaders: list[int]) -> None:
        if len(self.members) > 1:
            options = dist.BroadcastOptions()
            options.rootRank = next(index for index, member in enumerate(self.members) if member in leaders)
            self._await(self._gloo.broadcast([flat.view(torch.uint8)], options))

    # Both are made at their first use. Until Python 3.12, `cached_property` would make every other group wait for that.
    @property
    def _gloo(self) -> Any:
        if "gloo" not in self._backends:
            timeout = datetime.timedelta(seconds=self._channel.timeout)
            self._backends["gloo"] = dist.ProcessGroupGloo(*self._place("gloo"), timeout=timeout)
        return self._backends["gloo"]

    @property
    def _device_backend(self) -> Any:
        if "nccl" not in self._backends:
            self._backends["nccl"] = dist.ProcessGroupNCCL(*self._place("nccl"), dist.ProcessGroupNCCL.Options())
        return self._backends["nccl"]

    def _place(self, backend: str) -> tuple[Any, int, int]:
        return dist.PrefixStore(backend, self._store), self.members.index(self._channel.me), len(self.members)

    def _await(self, work: Any) -> None:
        # Gloo's own wait would not end when a rank falls silent, or when one on another island fails.
        channel, mesh = self._channel, self._channel.mesh
        others = [channel.ranks[member] for member in self.members if member != channel.me]
        wait = Wait(channel.key, channel.call, channel.timeout, ())
        try:
            while not work.is_completed():
                # One that has left may have done its share, and Gloo knows whether it has.
                wait.peers = [rank for rank in others if not mesh.has_left(rank)]
                mesh.check(wait)
                time.sleep(POLL)
        except BridgeError:
            # Gloo cannot cancel a call, and freeing it waits for the call. Never free it, so that the rank can exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._gloo, work)))
            raise
        try:
            work.wait()
        except RuntimeError:
            deadline = time.monotonic() + NEWS_WAIT
            while not (left := list(filter(mesh.has_left, others))) and time.monotonic() < deadline:
                time.sleep(POLL)
            if not left:
                raise
            raise mesh.fail(
                f"Connection closed by peer: {mesh.names(left)} left before the end of {wait.call}"
            ) from None

"""The collectives, on flat CPU tensors. They run one after another, in the group's own thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch

from . import transfers
from .channel import Channel, tensor_of
from .island import NATIVE_DTYPES, Island
from .mesh import BridgeError
from .reductions import Reduction

SMALL = 2**16  # if a member has no more bytes to send in all, they travel with its announcement of the call


def describe(*tensors: torch.Tensor) -> str:
    """Write what must be the same on every rank, as `float32[1000]`."""
    sizes = [tensor.numel() for tensor in tensors]
    return f"{str(tensors[0].dtype).removeprefix('torch.')}{sizes[:1] if len(set(sizes)) == 1 else sizes}"


class Collectives:
    def __init__(self, channel: Channel, island: Island) -> None:
        self._channel, self._island = channel, island
        self._everyone = list(range(channel.size))

    def uses_islands(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in NATIVE_DTYPES and not self._is_small(tensor)

    def all_reduce(
        self, flat: torch.Tensor, reduction: Reduction, await_island: Callable[[], None] | None = None
    ) -> None:
        """With `await_island`, the island is reducing on its devices, and `flat` holds its result after that call."""
        self._reduce(f"all_reduce({describe(flat)}, {reduction.name})", flat, reduction, await_island)

    def reduce(self, flat: torch.Tensor, reduction: Reduction, root: int) -> None:
        call = f"reduce({describe(flat)}, {reduction.name}, to {root})"
        self._reduce(call, flat if root == self._channel.me else flat.clone(), reduction, None)

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        channel, call = self._channel, f"broadcast({describe(flat)}, from {root})"
        if self._is_small(flat):
            arrivals = channel.agree(call, flat if channel.me == root else None)
            flat.copy_(tensor_of(arrivals[root].data, flat.dtype))
            return
        channel.agree(call)
        leaders = self._island.leaders(root)
        if channel.me in leaders:
            transfers.along_chain(channel, leaders, flat)
        self._island.broadcast(flat, leaders)

    def all_gather(self, parts: Sequence[torch.Tensor], own: torch.Tensor) -> None:
        channel, call = self._channel, f"all_gather({describe(*parts)})"
        if all(map(self._is_small, parts)):
            for part, arrival in zip(parts, channel.agree(call, own)):
                part.copy_(tensor_of(arrival.data, part.dtype))
            return
        channel.agree(call)
        parts[channel.me].copy_(own)
        transfers.around_ring(channel, self._everyone, parts, reduce=None, gather=True)

    def reduce_scatter(self, own: torch.Tensor, parts: Sequence[torch.Tensor], reduction: Reduction) -> None:
        channel = self._channel
        channel.agree(f"reduce_scatter({describe(*parts)}, {reduction.name})")
        sums = [part.clone() for part in parts]
        for part in sums:
            reduction.begin(part)
        transfers.around_ring(channel, self._everyone, sums, reduce=reduction.combine, gather=False)
        reduction.finish(own.copy_(sums[channel.me]), channel.size)

    def gather(self, parts: Sequence[torch.Tensor], own: torch.Tensor, root: int) -> None:
        self._channel.agree(f"gather({describe(own)}, to {root})")
        transfers.pairwise(self._channel, {root: own}, dict(enumerate(parts)))

    def scatter(self, own: torch.Tensor, parts: Sequence[torch.Tensor], root: int) -> None:
        self._channel.agree(f"scatter({describe(own)}, from {root})")
        transfers.pairwise(self._channel, dict(enumerate(parts)), {root: own})

    def all_to_all(self, incoming: Sequence[torch.Tensor], outgoing: Sequence[torch.Tensor]) -> None:
        channel = self._channel
        sizes = [[describe(part) for part in parts] for parts in (outgoing, incoming)]
        arrivals = channel.agree("all_to_all()", detail=sizes)
        for sender, source in enumerate(channel.ranks):
            for receiver, target in enumerate(channel.ranks):
                sent, expected = arrivals[sender].detail[0][receiver], arrivals[receiver].detail[1][sender]
                if sent != expected:
                    calls = {
                        source: f"all_to_all(sending {sent} to {receiver})",
                        target: f"all_to_all(expecting {expected} from {sender})",
                    }
                    raise channel.disagreement(calls)
        transfers.pairwise(channel, dict(enumerate(outgoing)), dict(enumerate(incoming)))

    def barrier(self, timeout: float | None) -> None:
        self._channel.agree("barrier()", timeout=timeout)

    def monitored_barrier(self, timeout: float) -> None:
        try:
            self._channel.agree("monitored_barrier()", timeout=timeout)
        except BridgeError as error:
            if not str(error).startswith("Timed out"):
                raise
            raise BridgeError(f"Ranks failed to pass monitoredBarrier: {error}") from None

    def _is_small(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.nbytes * (self._channel.size - 1) <= SMALL)

    def _reduce(
        self, call: str, flat: torch.Tensor, reduction: Reduction, await_island: Callable[[], None] | None
    ) -> None:
        channel, island = self._channel, self._island
        reduction.begin(flat)
        if self._is_small(flat):
            # Every member combines the same values in the same order.
            first, *others = (tensor_of(arrival.data, flat.dtype) for arrival in channel.agree(call, flat))
            flat.copy_(first)
            for other in others:
                reduction.combine(flat, other)
        elif self.uses_islands(flat):
            channel.agree(call)
            if await_island:
                await_island()
            else:
                island.reduce(flat, reduction)
            self._reduce_among(island.leaders(), flat, reduction)
            island.broadcast(flat, island.leaders())
        else:
            channel.agree(call)
            self._reduce_among(self._everyone, flat, reduction)
        reduction.finish(flat, channel.size)

    def _reduce_among(self, ring: list[int], flat: torch.Tensor, reduction: Reduction) -> None:
        if self._channel.me in ring:
            parts = flat.tensor_split(len(ring))
            transfers.around_ring(self._channel, ring, parts, reduce=reduction.combine, gather=True)

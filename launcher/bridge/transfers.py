"""Moving flat CPU tensors among a group's members, in chunks, so that links stay busy and little memory is needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch

from .channel import Channel
from .slots import SLOT

CHUNK = SLOT  # bytes
WINDOW = 6  # chunks that a member sends before it waits for one
Combine = Callable[[torch.Tensor, torch.Tensor], object]  # updates its first argument


def chunks(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    return flat.split(CHUNK // flat.element_size()) if flat.numel() else ()


def around_ring(
    channel: Channel, ring: Sequence[int], parts: Sequence[torch.Tensor], *, reduce: Combine | None, gather: bool
) -> None:
    """Reduce part i onto the ring's member i, or copy it from there to all, or do one and then the other.

    Each element is reduced by one member and copied to the rest, so all get the same bits.
    """
    size, me = len(ring), ring.index(channel.me)
    after, before = ring[(me + 1) % size], ring[me - 1]
    laps, width = _laps(max(part.nbytes for part in parts))
    pieces = [part.tensor_split(laps * width) for part in parts]
    steps: list[tuple[int, Combine]] = []  # the part that goes out, and what is done with the one before it
    if reduce:
        steps += [(me - step - 1, reduce) for step in range(size - 1)]
    if gather:
        steps += [(me - step, torch.Tensor.copy_) for step in range(size - 1)]
    moves = [
        (part, lap * width + piece, combine) for lap in range(laps) for part, combine in steps for piece in range(width)
    ]
    # What a step receives is what the next one sends. So each piece goes on at once, while it is in the CPU's cache.
    lead = width - 1
    for index in range(len(moves) + lead):
        if index < len(moves):
            part, piece, _ = moves[index]
            channel.send(after, pieces[part % size][piece])
        if index >= lead:
            part, piece, combine = moves[index - lead]
            target = pieces[(part - 1) % size][piece]
            combine(target, channel.receive(before, target.dtype))


def _laps(size: int) -> tuple[int, int]:
    """Cut a part into laps around the ring, and each lap into pieces. With one, the link would wait for the CPU."""
    count = max(1, -(-size // CHUNK), min(3, 4 * size // CHUNK))
    laps = -(-count // WINDOW)
    return laps, -(-count // laps)


def along_chain(channel: Channel, chain: Sequence[int], flat: torch.Tensor) -> None:
    """Copy the first member's tensor to the others."""
    me = chain.index(channel.me)
    for chunk in chunks(flat):
        if me > 0:
            chunk.copy_(channel.receive(chain[me - 1], chunk.dtype))
        if me + 1 < len(chain):
            channel.send(chain[me + 1], chunk)


def pairwise(channel: Channel, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]) -> None:
    """Send each member its own tensor, and receive one from each."""
    me, size = channel.me, channel.size
    if me in outgoing:
        incoming[me].copy_(outgoing[me])
    for distance in range(1, size):
        target, source = (me + distance) % size, (me - distance) % size
        sent = chunks(outgoing[target]) if target in outgoing else ()
        received = chunks(incoming[source]) if source in incoming else ()
        for index in range(max(len(sent), len(received) + WINDOW)):
            if index < len(sent):
                channel.send(target, sent[index])
            if 0 <= index - WINDOW < len(received):
                received[index - WINDOW].copy_(channel.receive(source, incoming[source].dtype))

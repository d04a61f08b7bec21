"""Which rank runs which of a model's layers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.wording import counted, size

# Python, the engine and the temporaries of one step.
RUNTIME = 600 * 10**6

_ALIKE = 0.75
_CONTEXT_BEFORE_SPEED = 32_768  # a fast rank is not filled so far that less than this is left, if memory allows it


@dataclass(frozen=True)
class Sizes:
    """What a model takes in memory, in bytes."""

    layers: tuple[int, ...]
    embedding: int  # on the first rank
    head: int  # on the last
    shared: int  # on all
    cache: int  # for one token in one layer
    active: float = 1.0  # the share of a layer's weights that a token uses, which is below 1 with experts


@dataclass(frozen=True)
class Room:
    """One rank's place."""

    host: str
    memory: int
    layers: int | None = None  # as the user has set it
    copies_head: bool = False  # it holds the head twice while it loads
    limit: str = ""  # says what keeps `memory` below what is free
    speed: float | None = None  # bytes of weights that it reads in a second


@dataclass(frozen=True)
class Split:
    layers: tuple[range, ...]
    weights: tuple[int, ...]
    cache_tokens: int  # how many tokens all ranks have room to cache


def split_layers(sizes: Sizes, rooms: Sequence[Room], context: int) -> Split:
    """Gives each rank room for one sequence of `context` tokens, and if it can, an equal time for its layers."""
    by_memory = _split(sizes, rooms, context, [max(room.memory - RUNTIME, 1) for room in rooms])
    speeds = [room.speed for room in rooms if room.speed]
    if len(speeds) < len(rooms):
        return by_memory
    # A small difference may be noise in the measurement, and would move layers between equal hosts.
    speeds = [max(speeds) if speed > _ALIKE * max(speeds) else speed for speed in speeds]
    return _split(sizes, rooms, max(context, min(by_memory.cache_tokens, _CONTEXT_BEFORE_SPEED)), speeds)


def _split(sizes: Sizes, rooms: Sequence[Room], context: int, shares: Sequence[float]) -> Split:
    """Finds the split that fits, and whose loads are nearest to the proportions of `shares`."""
    count = len(sizes.layers)
    _check_counts(count, rooms)
    before = [0, *itertools.accumulate(sizes.layers)]

    def weights(start: int, stop: int) -> int:
        ends = sizes.embedding * (start == 0) + sizes.head * (stop == count)
        return before[stop] - before[start] + ends + sizes.shared

    def need(start: int, stop: int) -> int:
        cache = (stop - start) * sizes.cache * context
        return RUNTIME + weights(start, stop) + max(cache, sizes.head * (stop == count and rooms[-1].copies_head))

    # For each number of layers placed so far: the worst overflow, the sum of squared loads, and the bounds.
    # Squares spread the load among all ranks, where the worst alone would leave the others arbitrary.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, (0,))}
    for room, share in zip(rooms, shares, strict=True):
        reached: dict[int, tuple[float, float, tuple[int, ...]]] = {}
        for start, (overflow, squares, bounds) in best.items():
            for stop in range(start + (room.layers or 1), min(start + (room.layers or count), count) + 1):
                load = need(start, stop) - RUNTIME
                option = (
                    max(overflow, need(start, stop) - room.memory),
                    squares + load**2 / share,
                    (*bounds, stop),
                )
                reached[stop] = min(option, reached.get(stop, option))
        best = reached
    overflow, _, bounds = best[count]
    spans = list(itertools.pairwise(bounds))
    if overflow:
        raise Refused(_too_large(rooms, spans, [need(*span) for span in spans], weights(0, count), context))
    # Only half of what is spare: the pool is copied when it grows, and a step gathers its keys from it.
    spare = min(
        (room.memory - need(start, stop)) // 2 // max((stop - start) * sizes.cache, 1)
        for room, (start, stop) in zip(rooms, spans, strict=True)
    )
    return Split(tuple(range(*span) for span in spans), tuple(weights(*span) for span in spans), context + spare)


def _check_counts(count: int, rooms: Sequence[Room]) -> None:
    if len(rooms) > count:
        raise Refused(Finding(f"the model has {counted(count, 'layer')}, too few for {len(rooms)} ranks", "use fewer"))
    starved = tuple(dict.fromkeys(room.host for room in rooms if room.layers == 0))
    if starved:
        raise ConfigError(Finding("`layers` leaves a rank without a layer", "raise it, or lower `procs`", starved))
    given = sum(room.layers or 0 for room in rooms)
    others = sum(room.layers is None for room in rooms)
    if given + others > count or (not others and given != count):
        rest = f", of which the other {counted(others, 'rank')} must have one each" if others else ""
        message = f"`layers` adds up to {given}, but the model has {count}{rest}"
        raise ConfigError(Finding(message, "change `layers`, or leave it out to split by speed and memory"))


def _too_large(
    rooms: Sequence[Room], spans: Sequence[tuple[int, int]], needs: Sequence[int], weights: int, context: int
) -> Finding:
    shares = "; ".join(
        f"{room.host} would need {size(need)} for {counted(stop - start, 'layer')}"
        f" and has {size(room.memory)}{room.limit}"
        for room, (start, stop), need in zip(rooms, spans, needs, strict=True)
    )
    message = f"the model does not fit, with {size(weights)} of weights and a context of {context:,} tokens: {shares}"
    pinned = "change `layers`, " if any(room.layers for room in rooms) else ""
    return Finding(
        message,
        f"{pinned}free some memory, add a host, or choose a smaller `dtype`, `max_context` or model, or `quantize`",
    )

"""How fast one answer can come. Each token reads its weights once, stage after stage, and crosses every link."""

from collections.abc import Sequence

from launcher.plan.layers import Room, Sizes, Split

_HOP = 0.001  # seconds, as on a wired network


def predict(sizes: Sizes, rooms: Sequence[Room], split: Split) -> float | None:
    """Returns tokens/s, or None if a speed is not known."""
    seconds = _HOP * len(rooms) if len(rooms) > 1 else 0.0
    for room, layers in zip(rooms, split.layers, strict=True):
        if not room.speed:
            return None
        head = sizes.head if layers.stop == len(sizes.layers) else 0
        seconds += (sizes.active * sum(sizes.layers[layers.start : layers.stop]) + head) / room.speed
    return 1 / seconds

"""Running a range of a model's layers, behind one interface for all engines."""

from collections.abc import Sequence
from typing import Any, Protocol

from launcher.contract.checkpoint import Checkpoint, EngineName
from launcher.serve.step import Abilities, Copy, Hidden, Layout, Row


class Adapter(Protocol):
    device: str
    abilities: Abilities

    @property
    def memory(self) -> int:
        """The bytes of its weights and caches."""

    def reserve(self, layout: Layout) -> None:
        """Sets up the cache pool. Call it once, before the methods below."""

    def copy(self, copy: Copy) -> None:
        """Copies the start of one block of the pool into another."""

    def run(self, rows: Sequence[Row], hidden: Hidden | None) -> Any:
        """Extends each row's sequence. `hidden` has a line per token, and is None for the first stage.

        The last stage returns the float32 logits that the rows ask for, as a NumPy array or a tensor on its device.
        The others return their hidden states.
        """

    def release(self, sequence: int) -> None:
        """Forgets what it keeps for a sequence outside the pool. The sequence may be unknown."""


def load_adapter(
    engine: EngineName, folder: str, checkpoint: Checkpoint, layers: range, dtype: str, device: str
) -> Adapter:
    if engine == "mlx":
        from launcher.serve.adapters.mlx import MlxAdapter

        return MlxAdapter(folder, checkpoint, layers, dtype, device)
    from launcher.serve.adapters.torch import TorchAdapter

    return TorchAdapter(folder, checkpoint, layers, dtype, device)

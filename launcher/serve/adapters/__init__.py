"""Running a range of a model's layers, behind one interface for all engines."""

from collections.abc import Sequence
from typing import Protocol

from launcher.contract.checkpoint import Checkpoint
from launcher.serve.step import Floats, Row


class Adapter(Protocol):
    device: str

    @property
    def sequences(self) -> int:
        """How many sequences have a cache here."""

    def run(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        """Extend each row's sequence. `hidden` has a line per token, and is None for the first stage.

        The last stage returns a line of logits for each row that has a `sampling`, the others a line per token.
        """

    def release(self, sequence: int) -> None:
        """Forget a sequence, which may be unknown."""


def load_adapter(engine: str, folder: str, checkpoint: Checkpoint, layers: range, dtype: str, device: str) -> Adapter:
    if engine == "mlx":
        from launcher.serve.adapters.mlx import MlxAdapter

        return MlxAdapter(folder, checkpoint, layers, dtype)
    from launcher.serve.adapters.torch import TorchAdapter

    return TorchAdapter(folder, checkpoint, layers, dtype, device)

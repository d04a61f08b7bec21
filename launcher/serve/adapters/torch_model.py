"""A transformers model's own `forward`, entered at the stage's first layer and left after its last."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from launcher.contract.checkpoint import Checkpoint
from launcher.serve.adapters.torch_load import layer_list
from launcher.serve.step import Row


class _Left(Exception):
    """Carries the hidden states out of the model's `forward`."""


class CutModel:
    def __init__(self, model: Any, checkpoint: Checkpoint, layers: range, dtype: Any, device: str) -> None:
        self.config = model.config
        self.layers = layers
        self.device = device
        self.accepts = inspect.signature(model.forward).parameters
        self.line = torch.zeros(model.config.get_text_config().hidden_size, dtype=dtype, device=device)
        self._model = model
        self._last = layers.stop == checkpoint.layers
        self._incoming: Any = None
        self._wanted: list[int] | None = None
        if layers.start > 0:
            layer_list(model, checkpoint.layers)[layers.start].register_forward_pre_hook(self._enter, with_kwargs=True)
        if self._last:
            model.get_output_embeddings().register_forward_pre_hook(self._keep_wanted)
        else:
            layer_list(model, checkpoint.layers)[layers.stop - 1].register_forward_hook(self._leave)

    def wanted(self, rows: Sequence[Row]) -> list[int] | None:
        """Lists the tokens of a step whose output is needed, or returns None for all."""
        flags = [index >= len(row.tokens) - row.logits for row in rows for index in range(len(row.tokens))]
        return [index for index, flag in enumerate(flags) if flag] if self._last and not all(flags) else None

    def run_rows(self, rows: Sequence[Row], hidden: Any, **arguments: Any) -> Any:
        tokens = [token for row in rows for token in row.tokens]
        positions = [position for row in rows for position in range(row.position, row.end)]
        both = torch.tensor([tokens, positions], device=self.device)
        return self.run(both[0], both[1], hidden, self.wanted(rows), **arguments)

    def run(self, tokens: Any, positions: Any, hidden: Any, wanted: list[int] | None, **arguments: Any) -> Any:
        """Returns the hidden states, or on the last stage the `wanted` lines of logits."""
        self._incoming, self._wanted = None if hidden is None else hidden[None], wanted
        if "position_ids" in self.accepts:
            arguments["position_ids"] = positions[None]
        try:
            return self._model(input_ids=tokens[None], **arguments).logits[0]
        except _Left as left:
            return left.args[0][0]

    def _enter(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        # Not `inputs_embeds`: some models scale those, or add positions to them.
        return ((self._incoming, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": self._incoming})

    def _leave(self, layer: Any, args: Any, output: Any) -> None:
        raise _Left(output if isinstance(output, torch.Tensor) else output[0])

    def _keep_wanted(self, head: Any, args: tuple[Any, ...]) -> Any:
        return args[0] if self._wanted is None else args[0][:, self._wanted]

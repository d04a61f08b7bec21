"""The reduce ops."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from .transfers import Combine

_COMBINE: dict[str, Combine] = {
    "SUM": torch.Tensor.add_,
    "AVG": torch.Tensor.add_,
    "PREMUL_SUM": torch.Tensor.add_,
    "PRODUCT": torch.Tensor.mul_,
    "MIN": lambda ours, theirs: torch.minimum(ours, theirs, out=ours),
    "MAX": lambda ours, theirs: torch.maximum(ours, theirs, out=ours),
    "BAND": torch.Tensor.bitwise_and_,
    "BOR": torch.Tensor.bitwise_or_,
    "BXOR": torch.Tensor.bitwise_xor_,
}


class Reduction(NamedTuple):
    name: str
    factor: Any = None  # of PREMUL_SUM

    @property
    def combine(self) -> Combine:
        return _COMBINE[self.name]

    @property
    def native(self) -> Any:
        """The op that does `combine` in Gloo or NCCL."""
        return getattr(torch.distributed.ReduceOp, "SUM" if self.name in ("AVG", "PREMUL_SUM") else self.name)

    def begin(self, flat: torch.Tensor) -> None:
        if self.factor is not None:
            flat.mul_(self.factor)

    def finish(self, flat: torch.Tensor, members: int) -> None:
        if self.name == "AVG":
            flat.div_(members, rounding_mode=None if flat.is_floating_point() or flat.is_complex() else "trunc")


def reduction_of(op: Any, dtype: torch.dtype) -> Reduction:
    """Read a `ReduceOp`. Raises at once if it cannot be applied to this dtype."""
    kind, factor = op.__getstate__()
    return Reduction(_checked_name(kind, dtype), None if factor is None else float(factor))


@functools.cache
def _checked_name(kind: Any, dtype: torch.dtype) -> str:
    name: str = torch.distributed.ReduceOp.RedOpType(kind).name
    reduction = Reduction(name, 1.0 if name == "PREMUL_SUM" else None)
    try:
        sample = torch.ones(1, dtype=dtype, device="cpu")
        reduction.begin(sample)
        reduction.combine(sample, sample.clone())
        reduction.finish(sample, 1)
    except (KeyError, RuntimeError, TypeError):
        raise NotImplementedError(f"ddpctl's bridge does not support ReduceOp.{name} on {dtype}") from None
    return name

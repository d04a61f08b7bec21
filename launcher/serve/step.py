"""The message that travels once around the pipeline: a batch on its way out, its new tokens on the way back."""

import json
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Hidden states cross between stages as float32, which holds every engine's 16-bit types exactly.
Floats = NDArray[np.float32]

_LENGTH = struct.Struct("<I")


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


class Row(NamedTuple):
    """The next tokens of one sequence: a piece of its prompt, or the token that was last chosen."""

    sequence: int
    position: int
    tokens: list[int]
    sampling: Sampling | None = None  # None while more of the prompt is to come


class Report(NamedTuple):
    """A stage's totals since it started."""

    tokens: int = 0
    busy_seconds: float = 0.0
    sequences: int = 0  # that it holds a cache for now


@dataclass
class Step:
    rows: list[Row]
    release: list[int] = field(default_factory=list)  # sequences whose caches go before the rows run
    hidden: Floats | None = None  # one line per token, in the rows' order
    chosen: list[int] = field(default_factory=list)  # one token per row that has a `sampling`
    reports: list[Report] = field(default_factory=list)

    def encode(self) -> bytearray:
        shape = None if self.hidden is None else self.hidden.shape
        head = json.dumps([self.rows, self.release, self.chosen, self.reports, shape]).encode()
        head += b" " * (-len(head) % 4)  # keeps the floats aligned
        message = bytearray(_LENGTH.pack(len(head)) + head)
        if self.hidden is not None:
            message += np.ascontiguousarray(self.hidden).data
        return message

    @classmethod
    def decode(cls, message: bytearray) -> "Step":
        start = _LENGTH.size + _LENGTH.unpack_from(message)[0]
        rows, release, chosen, reports, shape = json.loads(message[_LENGTH.size : start])
        return cls(
            [Row(sequence, position, tokens, how and Sampling(*how)) for sequence, position, tokens, how in rows],
            release,
            np.frombuffer(message, np.float32, offset=start).reshape(shape) if shape else None,
            chosen,
            [Report(*report) for report in reports],
        )

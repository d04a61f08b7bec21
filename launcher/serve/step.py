"""The message that travels once around the pipeline: a batch on its way out, its new tokens on the way back."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.serve.request import Failure, Logprobs, Sampling, StageReport

# A line for each token, in the stage's own type. NumPy has no bfloat16, so those bits travel as uint16.
Hidden = NDArray[Any]

_LENGTH = struct.Struct("<I")


class Abilities(NamedTuple):
    paged: bool  # all that it keeps of a sequence is in the pool
    chunk: int  # how many tokens of a prompt it should take at once
    cache_tokens: int | None = None  # how many its device has room for, if it can tell
    flash: bool = False  # it may use FlashAttention, and so wants large blocks


class Layout(NamedTuple):
    """The cache pool, which is alike on all stages."""

    blocks: int
    block_size: int  # in tokens
    context: int
    max_batch: int


class Copy(NamedTuple):
    """Gives a sequence the first tokens of a block that it cannot share, because it goes on differently."""

    source: int
    target: int
    tokens: int


class Admission(NamedTuple):
    """Tells the last stage how to sample for a new sequence."""

    sequence: int
    sampling: Sampling
    prompt_length: int
    tokens: list[int]  # the prompt and the answer so far, if the sampling needs them


class Row(NamedTuple):
    """The next tokens of one sequence: a prefill chunk of its prompt, or a decode step's token and its drafts."""

    sequence: int
    position: int
    tokens: list[int]
    logits: int = 0  # how many of the last tokens need their logits
    blocks: Sequence[int] = ()  # the sequence's block table

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Choice(NamedTuple):
    """The token that follows a position: a sampled one, or the prompt's own if the prompt is being scored."""

    token: int
    logprobs: Logprobs | None = None


@dataclass
class Step:
    rows: list[Row]
    release: list[int] = field(default_factory=list)  # sequences that go before the rows run
    admit: list[Admission] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)  # made before the rows run
    hidden: Hidden | None = None
    chosen: list[Choice] = field(default_factory=list)  # one for each line of logits
    failed: list[tuple[int, Failure]] = field(default_factory=list)  # by sequence
    reports: list[StageReport] = field(default_factory=list)
    # A notice is no batch. The last stage sends one when a sequence's grammar has compiled, or has failed to.
    notice: int | None = None
    # At the start, one step collects every stage's abilities, and the next brings them the layout.
    abilities: list[Abilities] | None = None
    layout: Layout | None = None

    def encode(self) -> bytearray:
        form = None if self.hidden is None else (self.hidden.dtype.name, self.hidden.shape)
        head = json.dumps({**vars(self), "hidden": form}).encode()
        head += b" " * (-len(head) % 4)  # keeps the numbers aligned
        message = bytearray(_LENGTH.pack(len(head)) + head)
        if self.hidden is not None:
            message += np.ascontiguousarray(self.hidden).data
        return message

    @classmethod
    def decode(cls, message: bytearray) -> "Step":
        start = _LENGTH.size + _LENGTH.unpack_from(message)[0]
        head = json.loads(message[_LENGTH.size : start])
        form, abilities = head["hidden"], head["abilities"]
        return cls(
            rows=[Row(*row) for row in head["rows"]],
            release=head["release"],
            admit=[Admission(number, _sampling(how), *rest) for number, how, *rest in head["admit"]],
            copies=[Copy(*copy) for copy in head["copies"]],
            hidden=np.frombuffer(message, form[0], offset=start).reshape(form[1]) if form else None,
            chosen=[Choice(token, own and Logprobs(own[0], own[1], _pairs(own[2]))) for token, own in head["chosen"]],
            failed=[(number, Failure(*failure)) for number, failure in head["failed"]],
            reports=[StageReport(*report) for report in head["reports"]],
            notice=head["notice"],
            abilities=None if abilities is None else [Abilities(*own) for own in abilities],
            layout=head["layout"] and Layout(*head["layout"]),
        )


def _sampling(values: list[Any]) -> Sampling:
    sampling = Sampling(*values)
    return sampling._replace(logit_bias=_pairs(sampling.logit_bias))


def _pairs(pairs: Any) -> tuple[tuple[int, float], ...]:
    return tuple((token, value) for token, value in pairs)

"""Choosing tokens from a batch of logits, on the device that holds them.

The logits are a float32 NumPy array or torch tensor, and the code uses only what both libraries spell alike. The
random draws come from the host, so a seed means the same on every engine.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.serve.request import Logprobs, Sampling
from launcher.serve.step import Choice

NOT_A_NUMBER = -1  # in place of a token, when the model overflowed

_GREEDY_BELOW = 1e-5
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Line(NamedTuple):
    """What to do with one line of logits."""

    sampling: Sampling
    position: int  # of the token to choose
    known: int | None = None  # the prompt's own token, which is scored and not chosen
    prompt: Sequence[int] = ()  # this and the answer are needed only for penalties
    answer: Sequence[int] = ()
    barred: NDArray[np.bool_] | None = None  # by the grammar


def choose(logits: Any, lines: Sequence[Line]) -> list[Choice]:
    """Chooses a token for each line. A draw depends only on the seed and the position, not on batching or eviction."""
    xp = _library(logits)
    with np.errstate(all="ignore"):
        adjusted = _adjusted(logits, lines)
        tokens, best = adjusted.argmax(-1), xp.amax(adjusted, -1)
        drawing = [i for i, line in enumerate(lines) if line.known is None and not _greedy(line.sampling)]
        if drawing:
            tokens[drawing] = _draw(adjusted[drawing] - best[drawing][:, None], [lines[i] for i in drawing])
        found = zip(lines, xp.where(xp.isfinite(best), tokens, NOT_A_NUMBER).tolist(), strict=True)
        chosen = [token if line.known is None or token == NOT_A_NUMBER else line.known for line, token in found]
        return [
            Choice(token, _logprobs(logits[i], token, line) if token != NOT_A_NUMBER else None)
            for i, (line, token) in enumerate(zip(lines, chosen, strict=True))
        ]


def _greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _GREEDY_BELOW


def _adjusted(logits: Any, lines: Sequence[Line]) -> Any:
    changing = [
        i for i, line in enumerate(lines) if line.known is None and (line.sampling.stateful or line.sampling.logit_bias)
    ]
    adjusted = logits + 0 if changing else logits
    for index in changing:
        _adjust(adjusted[index], lines[index])
    return adjusted


def _adjust(logits: Any, line: Line) -> None:
    how, xp = line.sampling, _library(logits)
    if how.repetition_penalty != 1:
        seen = _beside(logits, np.unique([*line.prompt, *line.answer]))
        old = logits[seen]
        logits[seen] = xp.where(old > 0, old / how.repetition_penalty, old * how.repetition_penalty)
    if line.answer and (how.presence_penalty or how.frequency_penalty):
        used, counts = np.unique(line.answer, return_counts=True)
        penalties = how.presence_penalty + how.frequency_penalty * counts
        logits[_beside(logits, used)] -= _beside(logits, penalties.astype(np.float32))
    biases = {token: bias for token, bias in how.logit_bias if 0 <= token < len(logits)}
    if biases:
        logits[list(biases)] += _beside(logits, np.array(list(biases.values()), np.float32))
    if line.barred is not None:
        barred = np.ones(len(logits), np.bool_)  # a head and its tokenizer often differ in size
        barred[: len(line.barred)] = line.barred[: len(logits)]
        logits[:] = xp.where(_beside(logits, barred), -math.inf, logits)


def _draw(logits: Any, lines: Sequence[Line]) -> Any:
    """Draws from lines whose largest logit is 0."""
    xp, size = _library(logits), logits.shape[1]
    settings = [
        (how.temperature, how.top_p, how.min_p, np.random.default_rng([how.seed % 2**64, position]).random())
        for how, position, *_ in lines
    ]
    temperature, top_p, min_p, draw = _beside(logits, np.array(settings, np.float32).T[:, :, None].copy())
    weights = xp.exp(logits / temperature)
    if any(line.sampling.top_p < 1 or line.sampling.top_k > 0 for line in lines):
        falling, every = -_sorted(-weights), list(range(len(lines)))
        last = _beside(logits, np.array([min(max(line.sampling.top_k, 0) or size, size) - 1 for line in lines]))
        mass = _running_sum(falling)
        nucleus = (mass < top_p * mass[every, last][:, None]).sum(-1)
        last = xp.where(top_p[:, 0] < 1, xp.minimum(nucleus, last), last)
        min_p = xp.maximum(min_p, falling[every, last][:, None])
    if min_p.any():
        weights *= weights >= min_p
    mass = _running_sum(weights)
    # Below 1 even in float32, so that the token found is one with some weight.
    return (mass <= draw.clip(0, 1 - 2**-23) * mass[:, -1:]).sum(-1).clip(0, size - 1)


def _logprobs(logits: Any, token: int, line: Line) -> Logprobs | None:
    if line.sampling.logprobs is None and line.known is None:
        return None
    xp, shifted = _library(logits), logits - logits.max()
    logprobs = (shifted - xp.log(xp.exp(shifted).sum())).clip(_LEAST_LOGPROB, 0)
    top: list[tuple[int, float]] = []
    if count := min(line.sampling.logprobs or 0, len(logits)):
        best = np.argpartition(logprobs, -count)[-count:] if xp is np else logprobs.topk(count).indices
        top = sorted(zip(best.tolist(), logprobs[best].tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
    return Logprobs(token, float(logprobs[token]), tuple(top))


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _beside(logits: Any, array: NDArray[Any]) -> Any:
    return array if isinstance(logits, np.ndarray) else _library(logits).asarray(array, device=logits.device)


def _sorted(array: Any) -> Any:
    return np.sort(array) if isinstance(array, np.ndarray) else array.sort().values


def _running_sum(array: Any) -> Any:
    # NumPy adds one number at a time, which in float32 would lose the unlikely tokens. MPS has no float64.
    return array.cumsum(-1, dtype=np.float64) if isinstance(array, np.ndarray) else array.cumsum(-1)

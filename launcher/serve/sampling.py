"""Choosing a token. It is done in NumPy so that a seed means the same on every engine."""

import numpy as np

from launcher.serve.step import Floats, Sampling

NOT_A_NUMBER = -1  # in place of a token, when the model overflowed


def choose(logits: Floats, sampling: Sampling, position: int) -> int:
    """The draw depends only on the seed and the position, so batching and eviction cannot change it."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NOT_A_NUMBER
    if sampling.temperature < 1e-5:
        return best
    weights = np.exp((logits - logits[best]) / np.float32(sampling.temperature))
    if sampling.top_p < 1:
        falling = np.sort(weights)[::-1]
        mass = falling.cumsum(dtype=np.float64)
        weights[weights < falling[mass.searchsorted(sampling.top_p * mass[-1])]] = 0
    mass = weights.cumsum(dtype=np.float64)
    draw = np.random.default_rng([sampling.seed % 2**64, position]).random()
    return int(mass.searchsorted(draw * mass[-1], side="right"))

import numpy as np
import pytest

from launcher.serve.sampling import NOT_A_NUMBER, choose
from launcher.serve.step import Sampling

LOGITS = np.log(np.array([0.1, 0.5, 0.15, 0.25], dtype=np.float32))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5, seed=-3), np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        (Sampling(1, top_p=0.7), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(1, top_p=0), [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_temperature_and_top_p_say(sampling, expected):
    counts = np.bincount([choose(LOGITS, sampling, position) for position in range(4000)], minlength=4)
    assert counts / 4000 == pytest.approx(expected, abs=0.025)
    assert list(counts == 0) == [share == 0 for share in expected]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_gives_no_token(bad):
    assert choose(np.array([1, bad, 2], dtype=np.float32), Sampling(), 0) == NOT_A_NUMBER

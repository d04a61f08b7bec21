import numpy as np
import pytest

from launcher.serve.request import Sampling
from launcher.serve.sampling import NOT_A_NUMBER, Line, choose
from tests.support.needs import need_module

LOGITS = np.log(np.array([0.1, 0.5, 0.15, 0.25], dtype=np.float32))


@pytest.fixture(params=["numpy", "torch"])
def run(request):
    need_module(request.param)
    library = __import__(request.param)
    return lambda logits, *lines: choose(library.asarray(np.tile(np.float32(logits), (len(lines), 1))), lines)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5, seed=-3), np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        (Sampling(1, top_p=0.7), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(1, top_p=0), [0, 1, 0, 0]),
        (Sampling(1, top_k=3), [0, 5 / 9, 1 / 6, 5 / 18]),
        (Sampling(1, top_k=10**30), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(1, top_k=2, top_p=0.6), [0, 1, 0, 0]),
        (Sampling(1, min_p=0.4), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(1, logit_bias=((1, -200), (99, 5))), [0.2, 0, 0.3, 0.5]),
    ],
)
def test_tokens_come_as_often_as_the_settings_say(run, sampling, expected):
    chosen = run(LOGITS, *(Line(sampling, position) for position in range(4000)))
    counts = np.bincount([choice.token for choice in chosen], minlength=4)
    assert counts / 4000 == pytest.approx(expected, abs=0.025)
    assert list(counts == 0) == [share == 0 for share in expected]


def test_a_draw_does_not_depend_on_the_other_lines_or_the_library(run):
    settings = [Sampling(1), Sampling(0), Sampling(2, top_k=2), Sampling(1, top_p=0.8), Sampling(1, min_p=0.25)]
    lines = [Line(sampling, position) for position in range(20) for sampling in settings]
    assert run(LOGITS, *lines) == [choose(LOGITS[None], [line])[0] for line in lines]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(presence_penalty=1.5), 0),
        (Sampling(presence_penalty=0.6), 1),
        (Sampling(frequency_penalty=0.6), 0),
        (Sampling(repetition_penalty=2), 2),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(run, sampling, expected):
    assert run([3, 4, 2.5], Line(sampling, 3, prompt=[0], answer=[1, 1]))[0].token == expected


def test_logprobs_are_the_models_own(run):
    chosen, scored = run(LOGITS, Line(Sampling(logit_bias=((0, 50),), logprobs=2), 1), Line(Sampling(), 1, known=2))
    assert (chosen.token, np.exp(chosen.logprobs.logprob)) == (0, pytest.approx(0.1))
    assert {token: np.exp(value) for token, value in chosen.logprobs.top} == pytest.approx({1: 0.5, 3: 0.25})
    assert (scored.token, np.exp(scored.logprobs.logprob)) == (2, pytest.approx(0.15))


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_gives_no_token(run, bad, temperature):
    assert run([1, bad, 2], Line(Sampling(temperature, 0.5), 0))[0].token == NOT_A_NUMBER

"""The prefix cache and speculation, on real stages."""

import pytest

from launcher.serve.request import Sampling
from tests.support.engine import LocalEngine
from tests.support.models import tiny_model
from tests.support.needs import need_module

need_module("mlx_lm")

import torch  # noqa: E402

PROMPT = [3 + number * 7 % 300 for number in range(150)]


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


def tokens(outputs):
    return [output.token for output in outputs]


@pytest.mark.parametrize(("architecture", "max_batch"), [("llama", 1), ("gemma3_text", 32)])
def test_a_cached_prefix_never_changes_a_greedy_answer(architecture, max_batch, tmp_path):
    model = tiny_model(architecture, tmp_path)
    local = LocalEngine(tmp_path, ("mlx", 2), ("torch", 3), max_batch=max_batch, cache_tokens=1024)
    turn = PROMPT + greedy(model, PROMPT, 6) + [9, 8]
    for prompt, cached in [(PROMPT, 0), (turn, 155), (PROMPT, 149), ([*PROMPT[:70], 4, 5], 70)]:
        (outputs,) = local.answer((prompt, 6))
        assert (tokens(outputs), outputs[0].cached_tokens) == (greedy(model, prompt, 6), cached)


def test_a_model_outside_the_pool_reads_each_prompt_anew(tmp_path):
    model = tiny_model("stablelm", tmp_path)
    local = LocalEngine(tmp_path, ("mlx", 2), ("torch", 3))
    for _ in range(2):
        (outputs,) = local.answer((PROMPT, 4))
        assert (tokens(outputs), outputs[0].cached_tokens) == (greedy(model, PROMPT, 4), 0)


@pytest.mark.parametrize("stages", [(("mlx", 2), ("torch", 3)), (("torch", 2), ("mlx", 3))])
def test_speculation_saves_steps_and_changes_no_token(stages, tmp_path):
    tiny_model("llama", tmp_path)
    plain, guessing = (LocalEngine(tmp_path, *stages, speculation=kind) for kind in ("off", "ngram"))
    # With two tokens to choose from, endings recur all the time, and many guesses are wrong.
    for temperature in (0, 1):
        asked = (PROMPT[:9], 80, Sampling(temperature, logit_bias=((7, 100), (8, 100))))
        assert tokens(guessing.answer(asked)[0]) == tokens(plain.answer(asked)[0])
    assert guessing.engine.steps < plain.engine.steps
    assert guessing.engine.reports[0].tokens > plain.engine.reports[0].tokens

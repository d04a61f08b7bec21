import re

import pytest

from launcher.serve.request import Sampling
from tests.support.engine import LocalEngine
from tests.support.models import add_tokenizer, tiny_model
from tests.support.needs import need_module

need_module("mlx_lm")

import torch  # noqa: E402

PROMPT = [3 + number * 7 % 300 for number in range(200)]


@pytest.fixture(scope="module", params=["torch", "mlx"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model, tokenizer = tiny_model("llama", folder), add_tokenizer(folder)
    return LocalEngine(folder, ("torch", 2), (request.param, 3)), model, tokenizer


def test_a_prompt_is_scored_as_transformers_scores_it(served):
    engine, model, _ = served
    expected = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(199), PROMPT[1:]].tolist()
    engine.answer((PROMPT, 1))
    ((output,),) = engine.answer((PROMPT, 0, Sampling(prompt_logprobs=True, logprobs=1)))
    assert (output.token, output.finish, output.cached_tokens) == (None, "length", 0)
    assert [score.logprob for score in output.prompt_logprobs] == pytest.approx(expected, abs=1e-3)


def test_the_repetition_penalty_is_that_of_transformers(served):
    engine, model, _ = served
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False, repetition_penalty=1.5)
    (outputs,) = engine.answer((PROMPT, 20, Sampling(repetition_penalty=1.5)))
    assert [output.token for output in outputs] == expected[0, 200:].tolist()


def test_a_grammar_is_enforced_and_a_bad_one_ends_only_its_own_request(served):
    engine, _, tokenizer = served
    good, bad = Sampling(1, grammar='start: "id-" /[0-9]{3}/'), Sampling(grammar="start: missing")
    held, (failed,), free = engine.answer(([5], 20, good), ([5], 20, bad), ([5], 3))
    assert re.fullmatch(r"id-\d{3}</s>", tokenizer.decode([output.token for output in held]))
    assert (held[-1].finish, failed.finish, failed.failure.cause, len(free)) == ("stop", "error", "grammar", 3)
    assert "missing" in failed.failure.message

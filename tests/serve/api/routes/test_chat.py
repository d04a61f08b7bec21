import logging

import pytest

from launcher.serve.request import Sampling
from tests.support.needs import need_module
from tests.support.scripted import CALL, CONTEXT, HELLO, TOOLS, scripted_api
from tests.support.waiting import wait_until

need_module("openai")

from openai.types.chat import ChatCompletion, ChatCompletionChunk  # noqa: E402

PATH = "/v1/chat/completions"
ANSWER = f"<think>Hmm.</think>Let me see.\n{CALL}\n{CALL}"


def test_an_answer_and_its_stream_follow_the_official_schemas_and_agree(api):
    api.engine.say(ANSWER, ANSWER)
    asked = {"messages": HELLO, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}
    reply = api.chat(**asked)
    whole = ChatCompletion.model_validate(reply, strict=True)
    events = api.events(PATH, **asked, stream_options={"include_usage": True})
    *chunks, last = [ChatCompletionChunk.model_validate(event, strict=True) for event in events]
    choice, deltas = whole.choices[0], [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == choice.message.content == "Let me see."
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."
    calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert [(call.index, call.function.arguments) for call in calls] == list(enumerate(['{"city": "Zürich"}'] * 2))
    assert len({call.id for call in [*calls, *choice.message.tool_calls]}) == 4
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason == "tool_calls"
    scores = [one for chunk in chunks if chunk.choices[0].logprobs for one in chunk.choices[0].logprobs.content]
    assert scores == choice.logprobs.content
    assert b"".join(bytes(one.bytes) for one in scores) == ANSWER.encode()
    assert (last.usage, last.usage.prompt_tokens_details.cached_tokens) == (whole.usage, 3)
    assert reply["choices"][0]["message"]["refusal"] is None


def test_without_parallel_calls_the_answer_ends_with_its_first(api):
    api.engine.say(ANSWER)
    assert len(api.chat(tools=TOOLS, parallel_tool_calls=False)["choices"][0]["message"]["tool_calls"]) == 1


def test_every_sampling_setting_reaches_the_engine_and_each_choice_has_its_own_seed(api):
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 40, "min_p": 0.05, "seed": 7}
    settings |= {"presence_penalty": 0.1, "frequency_penalty": -0.2, "repetition_penalty": 1.1}
    api.engine.say("one", "three")
    reply = api.chat(**settings, logit_bias={"5": -100}, n=2)
    expected = Sampling(**settings, logit_bias=((5, -100),))
    assert [request.sampling for request in api.engine.requests] == [expected, expected._replace(seed=8)]
    assert [(one["index"], one["message"]["content"]) for one in reply["choices"]] == [(0, "one"), (1, "three")]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (24, 10)


@pytest.mark.parametrize("limit", [-1, None, CONTEXT, 10**30])
def test_max_tokens_is_clamped_to_the_context(api, limit):
    api.chat(max_tokens=limit)
    request = api.engine.requests[-1]
    assert len(request.prompt) + request.max_tokens == CONTEXT


def test_an_overflow_has_the_words_that_clients_look_for(api):
    error = api.chat(400, messages=[{"role": "user", "content": "x" * CONTEXT}])["error"]
    assert (error["message"].startswith("prompt is too long"), error["code"]) == (True, "context_length_exceeded")


@pytest.mark.parametrize(
    ("stop", "text"),
    [(["<s>"], "a"), (["<s>user"], "ab"), (["<", "s>x"], "abuser c"), ([*"0123456789ABCDEF", "c"], "abuser ")],
)
def test_a_stop_string_may_hold_a_special_token_which_is_never_shown(api, stop, text):
    api.engine.say("a<s>b<s>user c")
    assert api.chat(stop=stop)["choices"][0]["message"]["content"] == text


def test_an_unknown_key_is_ignored_with_one_warning(api, caplog):
    others = {"cache_prompt": True, "keep_alive": "5m", "typical_p": 1, "mirostat": 0, "grammar": "", "top_k": -1}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            api.chat(never_heard_of=1, **others)
    assert caplog.messages == ["warning: ignoring the unknown request parameter 'never_heard_of'"]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"typical_p": 0.5}, "typical_p"),
        ({"functions": [{"name": "old"}]}, "functions"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
    ],
    ids=str,
)
def test_a_bad_or_unsupported_parameter_is_refused_by_name(api, body, param):
    assert (api.chat(400, **body)["error"]["param"], api.engine.requests) == (param, [])


def test_the_model_answers_to_its_name_and_to_its_source(api):
    assert [api.chat(model=name)["model"] for name in ("tiny", "org/tiny")] == ["tiny", "tiny"]
    assert api.chat(404, model="other")["error"]["code"] == "model_not_found"


def test_each_choice_takes_a_place_in_the_queue_and_gives_it_back_when_it_ends(monkeypatch):
    import http.client
    import json

    monkeypatch.setattr("launcher.serve.api.answer.KEEPALIVE_SECONDS", 0.01)
    with scripted_api(max_batch=2, max_queue=1) as api:
        assert api.chat(400, n=4)["error"]["param"] == "n"
        api.engine.say(None, None, "done")
        connection = http.client.HTTPConnection("127.0.0.1", api.port, timeout=120)
        connection.request("POST", PATH, json.dumps({"messages": HELLO, "n": 3, "stream": True}))
        with connection.getresponse() as response:
            assert b": keep-alive\n" in iter(response.readline, b"")
            api.chat(429, n=2)
            api.chat()
        connection.close()
        wait_until(lambda: sorted(api.engine.cancelled) == [0, 1, 2, 3], "every choice to be cancelled")

"""Requests for every route, each with a few values replaced at random. A seed fixes them."""

import copy
import json
import random

from tests.support.scripted import HELLO, TOOLS, WEATHER

_SAMPLING = {
    **{"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "stream": False, "stop": ["x"]},
    **{"presence_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {"5": 1}, "chat_template_kwargs": {"a": 1}},
}
_SCHEMA = {"type": "json_schema", "schema": WEATHER["parameters"]}
_CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
_VALID = {
    "/v1/completions": {"prompt": ["Once", [5, 6]], "echo": True, "logprobs": 2, "n": 2},
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": _CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "cold"},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "response_format": {"type": "json_schema", "json_schema": _SCHEMA},
        "logprobs": True,
        "top_logprobs": 1,
    },
    "/v1/responses": {
        "input": [
            *HELLO,
            {"type": "function_call", "call_id": "1", **_CALL},
            {"type": "function_call_output", "call_id": "1", "output": "cold"},
        ],
        "tools": [{"type": "function", "strict": True, **WEATHER}],
        "text": {"format": _SCHEMA},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": {
        "system": "Be brief.",
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "cold"}]},
        ],
        "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "output_config": {"format": _SCHEMA},
    },
}
_VALID["/v1/messages/count_tokens"] = _VALID["/v1/messages"]
_ODD = [
    *(None, True, False, 0, -1, 1, 2, 100, 1e-320, 1e308, 2**63, -(10**40), 10**400, float("nan"), float("inf")),
    *("", " ", "\0", "\ud800", "世", "<s>", "{{ 1/0 }}", "ARGUMENTS", "assistant", "tool", "x" * 7000),
    *([], [[]], [None], [{}], [-1], {}, {"": {}}, {"type": []}, {"type": "text"}, {"$ref": "#"}),
]


def mutants(seed, count):
    """Yields pairs of a path and a body. No answer is longer than three tokens."""
    chance = random.Random(seed)
    for _ in range(count):
        path = chance.choice(sorted(_VALID))
        body = json.loads(json.dumps({**_SAMPLING, **_VALID[path], "stream": chance.random() < 0.3}))
        for _ in range(chance.choice([1, 1, 2, 3])):
            parent, key = chance.choice(list(_places(body)))
            if chance.random() < 0.15:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(chance.choice(_ODD))
        yield path, {**body, "max_tokens": 3}


def check_reply(path, body, status, text):
    """Fails unless the reply is an answer, or a refusal in the route's own shape."""
    assert status in (200, 400), (path, body, text)
    if status == 400:
        anthropic = path.startswith("/v1/messages")
        assert set(json.loads(text)["error"]) == {"type", "message", *(() if anthropic else ("param", "code"))}
    elif body.get("stream") and not path.endswith("count_tokens"):
        last = text.strip().splitlines()[-1]
        assert last == "data: [DONE]" or json.loads(last[6:])["type"] in _LAST_EVENTS, (path, body, text)
        assert "server_error" not in text and "api_error" not in text, (path, body, text)


_LAST_EVENTS = ("message_stop", "error", "response.completed", "response.incomplete", "response.failed")


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])

import pydantic
import pytest

from tests.support.needs import need_module
from tests.support.scripted import CALL, HELLO, TOOLS, WEATHER

need_module("anthropic")

import anthropic  # noqa: E402

TOOL = {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}
ASKED = {"model": "tiny", "max_tokens": 500, "messages": HELLO, "tools": [TOOL]}
ANSWER = f"<think>Hmm.</think>Let me see.\n{CALL}"


@pytest.fixture
def client(api):
    with anthropic.Anthropic(base_url=api.url, api_key=api.key, max_retries=0) as made:
        yield made


def test_an_answer_and_its_stream_follow_the_official_schemas_and_agree(api, client):
    api.engine.say(*[ANSWER] * 3)
    whole = anthropic.types.Message.model_validate(api.post("/v1/messages", **ASKED), strict=True)
    for event in api.events("/v1/messages", **ASKED):
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event, strict=True)
    with client.messages.stream(**ASKED) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, use = message.content
        assert (thinking.thinking, text.text, use.name, use.input) == (
            "Hmm.",
            "Let me see.",
            "weather",
            {"city": "Zürich"},
        )
        assert (message.stop_reason, message.usage.cache_read_input_tokens) == ("tool_use", 3)
        assert message.usage.input_tokens + 3 == len(api.engine.requests[-1].prompt)


def test_a_conversation_has_the_prompt_of_the_same_chat_and_is_counted(api, client):
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "cold"}]}
    messages = [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    client.messages.create(**{**ASKED, "messages": messages}, system=system)
    counted = client.messages.count_tokens(model="tiny", messages=messages, system=system, tools=[TOOL])
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    exchange = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "cold"}]
    api.chat(messages=[{"role": "system", "content": "Be brief."}, *HELLO, *exchange], tools=TOOLS)
    first, second = api.engine.requests
    assert (first.prompt, counted.input_tokens) == (second.prompt, len(second.prompt))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("one two", "end_turn", None)),
        ({"max_tokens": 2}, ("on", "max_tokens", None)),
        ({"stop_sequences": ["x", " t"]}, ("one", "stop_sequence", " t")),
    ],
)
def test_the_stop_reason_says_why_the_answer_ended(api, client, settings, expected):
    api.engine.say("one two")
    message = client.messages.create(**{**ASKED, **settings})
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_errors_have_anthropics_shape_also_in_a_stream(api, client):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\]") as refused:
        client.messages.create(**{**ASKED, "messages": image})
    assert anthropic.types.ErrorResponse.model_validate(refused.value.body).error.type == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.create(**ASKED)
    api.engine.say("no call")
    with pytest.raises(anthropic.APIStatusError, match="cannot be enforced"):
        list(client.messages.create(**ASKED, tool_choice={"type": "any"}, stream=True))

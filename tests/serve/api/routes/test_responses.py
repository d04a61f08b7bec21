import pydantic
import pytest

from tests.support.needs import need_module
from tests.support.scripted import CALL, HELLO, TOOLS, WEATHER

need_module("openai")

import openai  # noqa: E402
from openai.types.responses import Response, ResponseStreamEvent  # noqa: E402

PATH = "/v1/responses"
ASKED = {"model": "tiny", "input": "Hello", "tools": [{"type": "function", **WEATHER}]}
ANSWER = f"<think>Hmm.</think>Let me see.\n{CALL}\n{CALL}"


def checked_events(api, **body):
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_python(event, strict=True) for event in api.events(PATH, **body)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_an_answer_and_its_stream_follow_the_official_schemas_and_agree(api):
    api.engine.say(*[ANSWER] * 3)
    whole = Response.model_validate(api.post(PATH, **ASKED), strict=True)
    events = checked_events(api, **ASKED)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Let me see."
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key=api.key) as client, client.responses.stream(**ASKED) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text) == ("Hmm.", "Let me see.")
        assert (response.status, response.output[2].arguments) == ("completed", '{"city": "Zürich"}')
        assert response.usage.input_tokens_details.cached_tokens == 3


def test_its_own_output_as_input_has_the_prompt_of_the_same_chat(api):
    api.engine.say(ANSWER, ANSWER)
    output, message = api.post(PATH, **ASKED)["output"], api.chat(tools=TOOLS)["choices"][0]["message"]
    results = [{"type": "function_call_output", "call_id": item["call_id"], "output": "sun"} for item in output[2:]]
    api.post(PATH, **{**ASKED, "input": [*HELLO, *output, *results]}, instructions="Be brief.")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "sun"} for call in message["tool_calls"]]
    api.chat(messages=[{"role": "system", "content": "Be brief."}, *HELLO, message, *results], tools=TOOLS)
    assert api.engine.requests[-1].prompt == api.engine.requests[-2].prompt


def test_an_answer_that_is_cut_off_is_incomplete_and_one_that_breaks_has_failed(api):
    api.engine.say("one two", "no call")
    last = checked_events(api, **ASKED, max_output_tokens=3)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert checked_events(api, **ASKED, tool_choice="required")[-1].type == "response.failed"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"n": 2}, "n"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content"),
    ],
    ids=str,
)
def test_what_needs_storage_a_hosted_tool_or_another_route_is_refused(api, body, param):
    assert api.post(PATH, 400, **{**ASKED, **body})["error"]["param"] == param

"""Uses a server through real client libraries, as their manuals do. It runs in the venv of .ci/setup.d/clients.sh.

    python clients.py URL KEY MODEL CLIENT...

For each client it prints, as JSON, the tool's arguments, the answer to the tool's result, and a structured answer.
"""

import asyncio
import json
import os
import sys
from typing import Literal

import pydantic

os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OTEL_SDK_DISABLED="true",
    DO_NOT_TRACK="1",
    NO_PROXY="*",
)
URL, KEY, MODEL, *CLIENTS = sys.argv[1:]
ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
NAME = [{"role": "user", "content": "Which city is the capital of France?"}]
HUGE = [{"role": "user", "content": "word " * 20_000}]
RESULT = "sunny"
SHORT = {"model": MODEL, "temperature": 0, "max_tokens": 8}
LONG = {**SHORT, "max_tokens": 60}


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Paris", "Rome"]


FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": Place.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
NAMED = {"type": "function", "function": {"name": "weather"}}


def only_loopback(event, arguments):
    """Stops a library that looks up any other host, as some do for telemetry or prices."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"the tests use only loopback, not {arguments[0]}")


def chat_round_trip(create):
    message = create(messages=ASK, tools=TOOLS, tool_choice=NAMED, **LONG)
    call = message.tool_calls[0]
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    answer = create(messages=[*ASK, message, result], tools=TOOLS, **SHORT)
    place = Place.model_validate_json(create(messages=NAME, response_format=Place, **LONG).content)
    return json.loads(call.function.arguments), answer.content, place


def with_openai(stream):
    import openai

    completions = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).chat.completions

    def create(**asked):
        if not stream:
            return (completions.parse if "response_format" in asked else completions.create)(**asked).choices[0].message
        with completions.stream(**asked) as events:
            return events.until_done().current_completion_snapshot.choices[0].message

    return chat_round_trip(create)


def with_litellm(stream):
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True

    def create(**asked):
        asked.update(model=f"openai/{MODEL}", api_base=f"{URL}/v1", api_key=KEY)
        reply = litellm.completion(**asked, stream=stream)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    expect(litellm.ContextWindowExceededError, lambda: create(messages=HUGE))
    return chat_round_trip(create)


def with_anthropic(stream):
    import anthropic

    messages = anthropic.Anthropic(base_url=URL, api_key=KEY).messages
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}]

    def create(temperature, **asked):
        asked["extra_body"] = {"temperature": temperature}
        if not stream:
            return (messages.parse if "output_format" in asked else messages.create)(**asked)
        with messages.stream(**asked) as events:
            return events.get_final_message()

    first = create(messages=ASK, tools=tools, tool_choice={"type": "tool", "name": "weather"}, **LONG)
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": RESULT}
    turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    answer = create(messages=turns, tools=tools, **SHORT).content[0].text
    return first.content[0].input, answer, create(messages=NAME, output_format=Place, **LONG).parsed_output


def with_langchain(stream):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    def model(settings):
        return ChatOpenAI(base_url=f"{URL}/v1", api_key=KEY, streaming=stream, **settings)

    expect(ContextOverflowError, lambda: model(SHORT).invoke(HUGE))
    message = model(LONG).bind_tools(TOOLS, tool_choice="weather").invoke(ASK)
    call = message.tool_calls[0]
    answer = model(SHORT).bind_tools(TOOLS).invoke([*ASK, message, ToolMessage(RESULT, tool_call_id=call["id"])])
    return call["args"], answer.content, model(LONG).with_structured_output(Place).invoke(NAME)


def with_pydantic_ai(stream):
    """Its default route is /v1/responses. With an output type it demands a call in every turn."""
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    called = []

    def weather(city: Literal["Paris", "Rome"]) -> str:
        """The weather in a city."""
        called.append({"city": city})
        return RESULT

    def settings(context):
        first = {"max_tokens": LONG["max_tokens"], "tool_choice": ["weather"], "parallel_tool_calls": False}
        return {"temperature": 0, **({"max_tokens": SHORT["max_tokens"]} if called else first)}

    async def run(agent, messages):
        if not stream:
            return (await agent.run(messages[0]["content"])).output
        async with agent.run_stream(messages[0]["content"]) as result:
            return await result.get_output()

    async def both():
        answer = await run(Agent(model, tools=[weather], model_settings=settings), ASK)
        greedy = {"temperature": 0, "max_tokens": LONG["max_tokens"]}
        place = await run(Agent(model, output_type=NativeOutput(Place), model_settings=greedy), NAME)
        return called[0], answer, place

    return asyncio.run(both())


def expect(kind, action):
    try:
        action()
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


sys.addaudithook(only_loopback)
for client in CLIENTS:
    for streamed in (False, True):
        arguments, text, structured = globals()[f"with_{client}"](streamed)
        print(json.dumps([client, streamed, arguments, text, structured.model_dump()]), flush=True)

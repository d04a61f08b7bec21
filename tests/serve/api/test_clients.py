"""Real client libraries against a real model on two stages."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.models import real_model
from tests.support.scripted import WEATHER
from tests.support.server import serving

PROGRAM = Path(needs.__file__).with_name("clients.py")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ("--dtype=float32", "--max-context=2048", "--max-batch=4")
    with serving(real_model(), tmp_path_factory.mktemp("logs"), *options, key="sesame") as running:
        yield running
        assert "Traceback" not in running.log(0)
        assert "ignoring" not in running.log(0)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "client",
    [
        "openai",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("anthropic", "langchain", "litellm", "pydantic_ai")),
    ],
)
def test_a_client_completes_a_tool_call_and_a_structured_answer_streamed_and_not(server, client):
    python = needs.TOOLS / "clients/bin/python"
    needs.need(python.exists(), "the client libraries of .ci/setup.d/clients.sh")
    ran = subprocess.run(
        [python, "-I", PROGRAM, server.url, server.key, "tiny", client], capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    whole, streamed = [json.loads(line)[2:] for line in ran.stdout.splitlines() if line.startswith("[")]
    arguments, answer, structured = whole
    assert (arguments, bool(answer), structured) == ({"city": "Paris"}, True, {"city": "Paris"})
    assert streamed == whole


@pytest.mark.timeout(900)
def test_an_agents_turns_find_their_repeated_tokens_in_the_prefix_cache(server):
    assert min(cached_shares(server, "tiny")) >= 0.95


def cached_shares(server, model):
    """Plays Claude Code, whose system prompt starts with a line that differs in each request."""
    tools = [{"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]}]
    messages, repeated = [{"role": "user", "content": "What is the weather in Paris?"}], 0
    for turn, choice in enumerate([{"type": "tool", "name": "weather"}, {"type": "auto"}] * 2):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={turn}", "Be brief.")]
        asked = {"model": model, "system": system, "messages": messages, "tools": tools, "tool_choice": choice}
        settings = {"temperature": 0, "max_tokens": 60 if "name" in choice else 6}
        status, body = server.post("/v1/messages", json.dumps({**asked, **settings}).encode())
        assert status == 200, body
        reply = json.loads(body)
        usage, calls = reply["usage"], [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        assert calls or "name" not in choice
        if repeated:
            yield usage["cache_read_input_tokens"] / repeated
        repeated = usage["input_tokens"] + usage["cache_read_input_tokens"] + usage["output_tokens"]
        results = [{"type": "tool_result", "tool_use_id": call, "content": "sunny"} for call in calls]
        messages.append({"role": "assistant", "content": reply["content"]})
        messages.append({"role": "user", "content": results or "And in Rome?"})

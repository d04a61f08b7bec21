import functools
import json

import jsonschema
import pytest

from tests.support.scripted import CALL, TOOLS, WEATHER

SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3}},
    "required": ["pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "dög"]}, {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]}},
}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_every_answer_of_a_model_that_writes_at_random_follows_the_schema(api):
    texts = [choice["message"]["content"] for choice in api.chat(response_format=formatted(SCHEMA), n=20)["choices"]]
    assert len(set(texts)) > 10
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_known_format_is_enforced_and_any_other_is_only_a_description(api):
    fields = {"day": {"format": "date"}, "file": {"format": "path"}, "format": {"const": {"format": "path"}}}
    schema = {"properties": fields, "required": list(fields)}
    good = '{"day": "2024-02-28", "file": "a b", "format": {"format": "path"}}'
    api.engine.say(good, good.replace("2024-02-28", "today"))
    assert api.chat(response_format=formatted(schema))["choices"][0]["message"]["content"] == good
    api.chat(400, response_format=formatted(schema))


def test_with_tools_and_a_schema_the_answer_is_either(api):
    api.engine.say(CALL, '{"pets": ["cat"]}', "Hello")
    asked = {"tools": TOOLS, "response_format": formatted(SCHEMA)}
    assert [api.chat(**asked)["choices"][0]["finish_reason"] for _ in range(2)] == ["tool_calls", "stop"]
    assert api.chat(400, **asked)["error"]["code"] == "invalid_json_schema"


def test_a_strict_tool_is_held_to_its_schema_even_where_the_model_chooses(api):
    wrong = CALL.replace('"Zürich"', "3")
    strict = [{"type": "function", "function": {**WEATHER, "strict": True}}]
    api.engine.say(f"Let me see.\n{CALL}\n{CALL}", "No need.", f"Let me see.\n{wrong}", wrong)
    assert len(api.chat(tools=strict)["choices"][0]["message"]["tool_calls"]) == 2
    assert api.chat(tools=strict)["choices"][0]["message"]["content"] == "No need."
    api.chat(400, tools=strict)
    assert api.chat(tools=TOOLS)["choices"][0]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"enum": [str(number) for number in range(20_000)]}, "longer than 100000 characters"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(40), {}), "more than 40 levels"),
        ({"items": {"required": [str(number) for number in range(1001)]}}, "more than 1000 properties"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
    ],
    ids=["large", "deep", "wide", "unsupported", "lenient", "dangling", "impossible"],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_the_engine_sees_it(api, schema, words):
    error = api.chat(400, response_format=formatted(schema))["error"]
    assert (words in error["message"], error["param"], api.engine.requests) == (True, "response_format", [])


def test_the_schema_of_a_tool_matters_only_where_it_is_enforced(api):
    tools = [{"function": {"name": "odd", "parameters": {"propertyNames": {"maxLength": 2}}}}]
    api.chat(tools=tools)
    assert (
        "the schema of 'odd' cannot be enforced"
        in api.chat(400, tools=tools, tool_choice="required")["error"]["message"]
    )

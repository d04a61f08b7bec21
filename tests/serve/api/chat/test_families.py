"""Each family's way to write calls and reasoning, from a template in its style to the API's answer."""

import json
import random
from typing import NamedTuple

import jsonschema
import pytest

from launcher.serve.api.chat.calls import FORMATS, Call
from launcher.serve.api.chat.parser import Syntax, Thinking
from tests.support.scripted import CALL, HELLO, TOOLS, WEATHER, Opening, scripted_api, tokenizer_with


class Family(NamedTuple):
    call: str  # how its template writes the call `f`
    answer: str  # how its model calls weather(city="Zürich", days=2)
    special: str = ""
    thought: str = "<think>\nHmm.\n</think>\n\n"
    one_call: bool = False
    lists_tools: bool = True

    def template(self):
        calls = "m.tool_calls[:1]" if self.one_call else "m.tool_calls"
        return (
            ("{% if tools %}{{ tools|tojson }}{% endif %}" if self.lists_tools else "")
            + "{% for m in messages %}<s>{{ m.role }}: {% if m.reasoning_content %}"
            + self.thought.replace("Hmm.", "{{ m.reasoning_content }}")
            + "{% endif %}{{ m.content }}{% if m.tool_calls %}{% for c in "
            + calls
            + " %}{% set f = c.function %}"
            + self.call
            + "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
        )


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


ARGUMENTS = '{"city": "Zürich", "days": 2}'
EACH = "{% for k, v in f.arguments.items() %}"
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments|tojson }}}'
BEGIN, END, SEPARATOR = map(
    deepseek, ("<|tool_calls_begin|><|tool_call_begin|>", "<|tool_call_end|><|tool_calls_end|>", "<|tool_sep|>")
)
DEEPSEEK = (BEGIN + END + SEPARATOR).replace("><", "> <")
FAMILIES = {
    "hermes": Family(
        f"<tool_call>\n{OBJECT}\n</tool_call>",
        f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
        "<tool_call> </tool_call> <think> </think>",
    ),
    "qwen-xml": Family(
        "<tool_call>\n<function={{ f.name }}>\n"
        + (EACH + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"),
        "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        "<tool_call>{{ f.name }}"
        + EACH
        + "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "llama": Family(
        OBJECT.replace('"arguments"', '"parameters"'),
        f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}',
        "<|python_tag|>",
        one_call=True,
    ),
    "mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments|tojson }}",
        f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
        "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
        "[THINK]Hmm.[/THINK]",
    ),
    "mistral-list": Family(
        "{% if c.id|length != 9 %}{{ raise_exception('a bad id') }}{% endif %}" + f"[TOOL_CALLS][{OBJECT}]",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}]',
        "[TOOL_CALLS]",
    ),
    "gemma": Family(
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + EACH + '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>',
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>',
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        "<|channel>thought\nHmm.\n<channel|>",
    ),
    "functiongemma": Family(
        "<start_function_call>call:{{ f.name }}{{ '{' }}"
        + (EACH + "{{ k }}:<escape>{{ v }}<escape>{% endfor %}}<end_function_call>"),
        "<start_function_call>call:weather{city:<escape>Zürich<escape>,days:2}<end_function_call>",
        "<start_function_call> <end_function_call> <escape>",
    ),
    "deepseek": Family(
        f"{BEGIN}{{{{ f.name }}}}{SEPARATOR}{{{{ '' + f.arguments }}}}{END}",
        f"{BEGIN}weather{SEPARATOR}{ARGUMENTS}{END}",
        DEEPSEEK,
        lists_tools=False,
    ),
    "deepseek-r1": Family(
        f"{BEGIN}function{SEPARATOR}{{{{ f.name }}}}\n```json\n{{{{ '' + f.arguments }}}}\n```{END}",
        f"{BEGIN}function{SEPARATOR}weather\n```json\n{ARGUMENTS}\n```{END}",
        DEEPSEEK,
        lists_tools=False,
    ),
    "gpt-oss": Family(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments|tojson }}<|call|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        "<|channel|> <|message|> <|end|> <|start|> <|call|> <|constrain|>",
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant",
        one_call=True,
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def served(request):
    family = FAMILIES[request.param]
    with scripted_api(tokenizer_with(family.template(), family.special.split())) as api:
        yield family, api


def calls_of(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def final(family, text):
    return f"<|channel|>final<|message|>{text}" if "<|message|>" in family.special else text


def test_every_format_has_a_family():
    assert set(FAMILIES) == {form.name for form in FORMATS}


def test_reasoning_and_a_call_are_told_apart(served):
    family, api = served
    api.engine.say(family.thought + family.answer)
    choice = api.chat(tools=TOOLS)["choices"][0]
    assert calls_of(choice["message"]) == [("weather", {"city": "Zürich", "days": 2})]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hmm.", None)
    assert choice["finish_reason"] == "tool_calls"
    assert WEATHER["description"] in api.engine.prompt


def test_text_stays_text_although_tools_are_offered(served):
    family, api = served
    text = 'It is {"name": "Bob"} < [3] and\n\nso on. '
    api.engine.say(*[family.thought + final(family, text)] * 2)
    for strict in (False, True):
        choice = api.chat(tools=[{"function": {**WEATHER, "strict": strict}}])["choices"][0]
        assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_parallel_calls_and_their_results_reach_the_prompt(served):
    _, api = served
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Oslo", "Lima")
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(calls, ("COLD", "WARM"), strict=True)
    ]
    api.chat(tools=TOOLS, messages=[*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results])
    assert [api.engine.prompt.count(word) for word in ("Oslo", "Lima", "COLD", "WARM")] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=["any", "named"]
)
def test_a_model_that_writes_at_random_still_makes_the_valid_call_that_is_demanded(served, choice):
    family, api = served
    api.engine.say(*[Opening(family.thought)] * 4)
    for answer in api.chat(tools=TOOLS, tool_choice=choice, n=4)["choices"]:
        assert (answer["finish_reason"], answer["message"]["content"]) == ("tool_calls", None)
        for name, arguments in calls_of(answer["message"]):
            assert name == "weather"
            jsonschema.validate(arguments, WEATHER["parameters"])


def test_a_model_may_think_before_an_answer_in_json_whose_strings_may_hold_markers(served):
    family, api = served
    value = {"note": "<b>a</b> {c}" if family.special else "<tool_call><think>"}
    api.engine.say(family.thought + final(family, json.dumps(value)))
    message = api.chat(tools=TOOLS, response_format={"type": "json_object"})["choices"][0]["message"]
    assert (json.loads(message["content"]), message["reasoning_content"]) == (value, "Hmm.")


def test_a_schema_with_references_leaves_room_for_a_call(served):
    family, api = served
    schema = {"properties": {"name": {"$ref": "#/$defs/one"}}, "required": ["name"], "$defs": {"one": {"const": 1}}}
    asked = {"tools": TOOLS, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    form = next(form for form in FORMATS if FAMILIES[form.name] is family).with_json()
    api.engine.say(final(family, '{"name": 1}'), form.write(ZURICH), final(family, '{"name": 2}'))
    assert api.chat(**asked)["choices"][0]["message"]["content"] == '{"name": 1}'
    assert calls_of(api.chat(**asked)["choices"][0]["message"]) == [ZURICH]
    api.chat(400, **asked)


def parse(form, text, size, start="open"):
    parser = Syntax(form, {"weather": WEATHER["parameters"]}, Thinking("<think>", "</think>"), start).parser()
    parts = [part for at in range(0, len(text), size) for part in parser.feed(text[at : at + size])]
    parts += parser.finish()
    texts = {kind: "".join(part.text for part in parts if part[0] == kind) for kind in ("reasoning", "content")}
    return texts["reasoning"], texts["content"], [part for part in parts if isinstance(part, Call)]


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_two_calls_are_read_however_the_text_is_cut(form):
    answer = FAMILIES[form.name].answer.replace("<|python_tag|>", "")
    text = answer + {"gpt-oss": "<|call|><|start|>assistant", "llama": "; "}.get(form.name, "\n") + answer
    for size in (1, 2, 7, len(text)):
        assert parse(form, text, size) == ("", "", [Call("weather", {"city": "Zürich", "days": 2})] * 2)


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_a_damaged_answer_never_raises(form):
    chance, answer = random.Random(0), FAMILIES[form.name].answer.replace("<|python_tag|>", "")
    for _ in range(200):
        text = answer[: chance.randrange(len(answer))] + answer[chance.randrange(len(answer)) :]
        assert parse(form, text, 1) == parse(form, text, len(text)), text


ZURICH = Call("weather", {"city": "Zürich"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Let me look.\n\n{CALL}\n", ("", "Let me look.", [ZURICH])),
        (CALL.removesuffix("</tool_call>"), ("", "", [ZURICH])),
        (CALL.replace("Zürich", "</tool_call>"), ("", "", [Call("weather", {"city": "</tool_call>"})])),
        ("So <tool_call>{oops}</tool_call> it is", ("", "So <tool_call>{oops}</tool_call> it is", [])),
        (CALL[:30], ("", CALL[:30], [])),
        (CALL.replace('"Zürich"', "NaN"), ("", CALL.replace('"Zürich"', "NaN"), [])),
        ("  a <think>b</think> <tool", ("", "  a <think>b</think> <tool", [])),
        (f"<think>{CALL}</think>No.", (CALL, "No.", [])),
        ("<think>cut o", ("cut o", "", [])),
        ("<thin", ("", "<thin", [])),
    ],
)
def test_what_is_no_whole_call_is_kept_as_text(text, expected):
    assert parse(FORMATS[0], text, 1) == parse(FORMATS[0], text, len(text)) == expected


def test_a_bare_value_takes_its_type_from_the_schema():
    glm = next(form for form in FORMATS if form.name == "glm")
    pairs = "<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key><arg_value>12</arg_value>"
    assert parse(glm, f"<tool_call>weather{pairs}</tool_call>", 1)[2] == [Call("weather", {"city": "12", "days": 12})]

import pytest

from tests.support.scripted import CALL, HELLO, TOOLS, scripted_api, tokenizer_with

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def test_a_template_that_knows_no_tools_gets_them_as_text_and_each_prompt_extends_the_last(api):
    api.engine.say(CALL, "Sunny.")
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    message = api.chat(messages=messages, tools=TOOLS)["choices"][0]["message"]
    first = api.engine.prompt
    assert first.startswith('<s>system: Be brief.\n\nYou can call these tools:\n{"name": "weather"')
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "sun"}
    api.chat(messages=[*messages, message, result], tools=TOOLS)
    assert api.engine.prompt == f"{first} {CALL}\n<s>user: <tool_response>\nsun\n</tool_response>\n<s>assistant:"


def test_with_tool_choice_none_no_tool_is_shown_and_no_call_is_read(api):
    api.engine.say(CALL)
    assert api.chat(tools=TOOLS, tool_choice="none")["choices"][0]["message"]["content"] == CALL
    assert "weather" not in api.engine.prompt


@pytest.mark.parametrize(
    ("last", "settings", "ending"),
    [
        ("Once upon", {}, "<s>assistant: Once upon"),
        ("Once upon", {"continue_final_message": False}, "<s>assistant: Once upon\n<s>assistant:"),
        (None, {}, "Hello\n<s>assistant:"),
    ],
)
def test_a_closing_assistant_message_is_continued(api, last, settings, ending):
    api.engine.say(" a time")
    reply = api.chat(messages=[*HELLO, {"role": "assistant", "content": last}], **settings)
    assert api.engine.prompt.endswith(ending)
    assert reply["choices"][0]["message"]["content"] == " a time"


def test_a_strict_template_gets_alternating_turns_and_no_system_message():
    strict = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + TURNS
    )
    with scripted_api(tokenizer_with(strict)) as api:
        api.chat(messages=[{"role": "developer", "content": "Be brief."}, *HELLO, *HELLO])
        assert api.engine.prompt == "[user]Be brief.\n\nHello\n\nHello"
        error = api.chat(400, messages=[{"role": "assistant", "content": "Hi"}, *HELLO])["error"]
        assert (error["param"], error["message"].endswith("roles must alternate")) == ("messages", True)


def test_a_late_system_message_that_the_template_refuses_joins_the_users(api):
    api.chat(messages=[*HELLO, {"role": "system", "content": "Be brief."}])
    assert api.engine.prompt == "<s>user: Hello\n\nBe brief.\n<s>assistant:"


def test_variables_reach_the_template_and_a_prompt_may_open_the_reasoning():
    template = TURNS + "{{ reasoning_effort }}{{ mood }}{% if enable_thinking %}<think>\n{% endif %}"
    with scripted_api(tokenizer_with(template)) as api:
        api.engine.say("Hmm.</think>\n\nYes.", "Hmm.</think>\n{}", "Yes.")
        reply = api.chat(reasoning_effort="low", chat_template_kwargs={"mood": "!"})
        assert api.engine.prompt == "[user]Hellolow!<think>\n"
        message = reply["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hmm.", "Yes.")
        assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": len("Hmm.</think>")}
        reply = api.chat(reasoning_effort="low", response_format={"type": "json_object"})
        assert reply["choices"][0]["message"]["content"] == "{}"
        assert "reasoning_content" not in api.chat(reasoning_effort="none")["choices"][0]["message"]
        assert api.engine.prompt == "[user]Hellonone"


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages"])
def test_a_variable_cannot_replace_the_template_or_its_input(api, name):
    assert api.chat(400, chat_template_kwargs={name: "x"})["error"]["param"] == "chat_template_kwargs"

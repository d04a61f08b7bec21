"""A model's chat template. What it can express is found by rendering small conversations, whatever the model's name."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.serve.api.chat.calls import FORMATS, GENERIC, HARMONY, Call, CallFormat, json_object
from launcher.serve.api.chat.parser import Syntax, Thinking
from launcher.serve.api.errors import ApiError

# As in OpenAI's chat API, but `content` is always a string.
Message = dict[str, Any]
Tool = dict[str, Any]

_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
)
_TOOL_PROMPT = """\
You can call these tools:
{tools}

To call a tool, write:
{example}
Its result will be sent to you. If you need no tool, answer in plain text."""

_QUESTION = {"role": "user", "content": "the question"}
_PROBES = [Call("first_probe", {"key": "value"}), Call("second_probe", {"key": "value"})]
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "a key"}}, "required": ["key"]}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "a probe", "parameters": _PARAMETERS}}
    for call in _PROBES
]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        sources = tokenizer.chat_template
        source = "".join(sources.values()) if isinstance(sources, dict) else sources
        markers = [pair for pair in _THINKING if pair.opener in source or pair.closer in source]
        self.thinks = bool(markers)
        self.thinking = (markers or _THINKING)[0]
        self._takes_system = "the rule" in self._probe([{"role": "system", "content": "the rule"}, _QUESTION])
        self._wants_json_text = not self._native_format(as_text=False) and bool(self._native_format(as_text=True))
        self._native = self._native_format(as_text=self._wants_json_text)
        self.calls = self._native or GENERIC
        self._lists_tools = bool(self._native) and _PROBES[1].name in self._probe([_QUESTION], _PROBE_TOOLS)
        both = self._probe(self._exchange(_PROBES, self._wants_json_text), _PROBE_TOOLS)
        self._takes_parallel = _PROBES[1].name in both.partition(_QUESTION["content"])[2]

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any], *, continued: bool
    ) -> str:
        """Returns the prompt. If `continued`, it ends inside the last message."""
        reserved = {"messages", "conversations", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := sorted(reserved & set(variables)):
            raise ApiError(400, f"'chat_template_kwargs' cannot set {taken[0]!r}", "chat_template_kwargs")
        adapted = list(self._in_native_form(messages) if self._native else _as_plain_text(messages))
        if tools and not self._lists_tools:
            adapted, tools = _with_system_text(adapted, self._describe(tools)), []
        if not self._takes_system:
            adapted = _alternating(adapted, system=False)
        try:
            return self._apply(adapted, tools, continued, variables)
        except Exception:  # a template is a program, and may raise anything
            try:
                return self._apply(_alternating(adapted, system=self._takes_system), tools, continued, variables)
            except Exception as error:
                problem = f"the model's chat template refuses these messages: {str(error)[:300]}"
                raise ApiError(400, problem, "messages") from None

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], continued: bool, variables: Mapping[str, Any]
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=not continued,
            continue_final_message=continued,
            tokenize=False,
            **variables,
        )
        return text

    def _probe(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._apply(messages, tools, False, {})
        except Exception:
            return ""

    def _native_format(self, *, as_text: bool) -> CallFormat | None:
        """Returns the format whose parser reads back a call that the template has written."""
        written = self._probe(self._exchange(_PROBES[:1], as_text), _PROBE_TOOLS).partition(_QUESTION["content"])[2]
        written, result, _ = written.partition("the result")
        if not result or '\\"key\\"' in written:
            return None
        for calls in FORMATS:
            start = 0 if calls is HARMONY else written.find(calls.opener or '{"name"')
            if not calls.opener and '"parameters"' not in written:  # any other JSON has markers that are not known here
                continue
            parser = Syntax(calls, {_PROBES[0].name: _PARAMETERS}, self.thinking, "open").parser()
            if start >= 0 and _PROBES[0] in list(parser.feed(written[start:])):
                return calls
        return None

    @staticmethod
    def _exchange(calls: Sequence[Call], as_text: bool) -> list[Message]:
        made, results = [], []
        for number, call in enumerate(calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments) if as_text else call.arguments}
            made.append({"id": f"probe{number:04}", "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": made[-1]["id"], "name": "tool", "content": "the result"})
        return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": made}, *results]

    def _in_native_form(self, messages: Sequence[Message]) -> Iterator[Message]:
        names: dict[str, str] = {}
        for message in messages if self._takes_parallel else _one_call_at_a_time(messages):
            if "tool_calls" in message:
                names.update((call["id"], call["function"]["name"]) for call in message["tool_calls"])
                yield {**message, "tool_calls": [self._native_call(call) for call in message["tool_calls"]]}
            elif message["role"] == "tool":
                identifier = message.get("tool_call_id", "")
                yield {"name": names.get(identifier, "tool"), **message, "tool_call_id": self._call_id(identifier)}
            else:
                yield message

    def _native_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        name, arguments = _parsed(call)
        written = json.dumps(arguments, ensure_ascii=False) if self._wants_json_text else arguments
        return {"id": self._call_id(call["id"]), "type": "function", "function": {"name": name, "arguments": written}}

    def _call_id(self, identifier: str) -> str:
        """Mistral's templates take only nine letters and digits."""
        is_mistral = self.calls.name.startswith("mistral")
        return hashlib.sha256(identifier.encode()).hexdigest()[:9] if is_mistral else identifier

    def _describe(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.calls.with_json().write(Call("tool_name", {"parameter": "value"}))
        return _TOOL_PROMPT.format(tools=listed, example=example)


def _parsed(call: Mapping[str, Any]) -> Call:
    name, text = call["function"]["name"], call["function"]["arguments"]
    try:
        return Call(name, json_object(text.strip() or "{}"))
    except ValueError:  # an agent sends a broken call back, so that the model can correct it
        return Call(name, {"invalid_json": text})


def _as_plain_text(messages: Sequence[Message]) -> Iterator[Message]:
    """Writes calls into the assistant's text and results into the user's, for a template that knows neither."""
    results: list[str] = []
    for number, message in enumerate(messages):
        if message["role"] == "tool":
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            if number + 1 == len(messages) or messages[number + 1]["role"] != "tool":
                yield {"role": "user", "content": "\n".join(results)}
                results = []
        elif "tool_calls" in message:
            parts = [message["content"], *(GENERIC.write(_parsed(call)) for call in message["tool_calls"])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            yield {**rest, "content": "\n".join(filter(None, parts))}
        else:
            yield message


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts each of several parallel calls directly before its result."""
    later: dict[str, Any] = {}
    for number, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) > 1:
            later = {call["id"]: call for call in calls}
            answered = messages[number + 1].get("tool_call_id") if number + 1 < len(messages) else None
            yield {**message, "tool_calls": [later.pop(answered if answered in later else calls[0]["id"])]}
            continue
        if message.get("tool_call_id") in later:
            yield {"role": "assistant", "content": "", "tool_calls": [later.pop(message["tool_call_id"])]}
        yield message


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _alternating(messages: Sequence[Message], *, system: bool) -> list[Message]:
    """Returns the conversation in the form that strict templates demand.

    It has no reasoning, no two messages of a role in a row, and a system message only at its start, if `system`.
    """
    joined: list[Message] = []
    for original in messages:
        message = {key: value for key, value in original.items() if key != "reasoning_content"}
        leads = system and all(earlier["role"] == "system" for earlier in joined)
        if message["role"] == "system" and not leads:
            message["role"] = "user"
        if joined and joined[-1]["role"] == message["role"] != "tool" and "tool_calls" not in joined[-1]:
            message["content"] = f"{joined.pop()['content']}\n\n{message['content']}"
        joined.append(message)
    return joined

"""The ways in which families of models write a tool call."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

Schemas = Mapping[str, Mapping[str, Any]]  # each tool's parameters, by its name


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `opener`, one `call` or several with `separator` between them, and `closer`."""

    name: str
    opener: str
    closer: str
    read: Callable[[str, Schemas], list[Call]]  # takes what is between the two; raises ValueError unless it is whole
    call: str | None = None  # with NAME and ARGUMENTS; None if the arguments are not JSON
    separator: str | None = None  # None if each call has a block of its own
    gap: str = ""  # between blocks
    markers: tuple[str, ...] = ()  # further special tokens that may be part of a block
    parallel: bool = True

    def with_json(self) -> "CallFormat":
        """Returns the format for calls that a grammar holds to a schema, which it can do only for JSON."""
        return self if self.call else replace(GENERIC, opener=self.opener, closer=self.closer)

    def around_arguments(self, name: str) -> tuple[str, str]:
        assert self.call
        before, after = self.call.split("ARGUMENTS")
        return before.replace("NAME", name), after

    def write(self, call: Call) -> str:
        before, after = self.around_arguments(call.name)
        return self.opener + before + json.dumps(call.arguments, ensure_ascii=False) + after + self.closer


def json_object(text: str) -> dict[str, Any]:
    value = _json(text)
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def _json(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)  # models put real line breaks in strings
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _whole(pattern: str, text: str) -> re.Match[str]:
    found = re.fullmatch(pattern, text.strip(), re.DOTALL)
    if not found:
        raise ValueError("not a whole call")
    return found


def _from_object(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters")) or {}
    return Call(value["name"], json_object(arguments if isinstance(arguments, str) else json.dumps(arguments)))


def _read_objects(text: str, schemas: Schemas) -> list[Call]:
    value = _json(text)
    return [_from_object(one) for one in (value if isinstance(value, list) and value else [value])]


def _read_llama(text: str, schemas: Schemas) -> list[Call]:
    call = _from_object(_json(text))
    if call.name not in schemas:  # with no marker, only the name tells a call from an answer in JSON
        raise ValueError("not a call")
    return [call]


def _read_mistral(text: str, schemas: Schemas) -> list[Call]:
    found = _whole(r"([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", text)
    return [Call(found[1], json_object(found[2]))]


def _read_mistral_list(text: str, schemas: Schemas) -> list[Call]:
    return _read_objects(_whole(r"\[.*\]", text)[0], schemas)


def _typed(name: str, pairs: list[tuple[str, str]], schemas: Schemas) -> Call:
    """Makes a call from bare values. Only the tool's schema tells the string "1" from the number 1."""
    properties = schemas.get(name, {}).get("properties")
    arguments: dict[str, Any] = {}
    for key, text in pairs:
        types = _types(properties.get(key) if isinstance(properties, dict) else None)
        try:
            value = _json({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
        except ValueError:
            value = text
        is_text = "string" in types and not (value is None and "null" in types)
        arguments[key] = text if is_text else value
    return Call(name, arguments)


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    nested = [kind for choice in choices for kind in _types(choice)] if isinstance(choices, list) else []
    return [*(own if isinstance(own, list) else [own]), *nested]


def _read_qwen_xml(text: str, schemas: Schemas) -> list[Call]:
    found = _whole(r"<function=([^>\n]+)>\s*(<parameter=.*</parameter>)?\s*</function>", text)
    pattern = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)"
    return [_typed(found[1], re.findall(pattern, found[2] or "", re.DOTALL), schemas)]


def _read_glm(text: str, schemas: Schemas) -> list[Call]:
    found = _whole(r"([\w.:/-]+)\s*(<arg_key>.*</arg_value>)?", text)
    pattern = r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)"
    return [_typed(found[1], re.findall(pattern, found[2] or "", re.DOTALL), schemas)]


def _gemma(name: str, opener: str, closer: str, quote: str) -> CallFormat:
    """Gemma's arguments are JSON with bare keys, and with a special token in place of quotation marks."""

    def read(text: str, schemas: Schemas) -> list[Call]:
        found = _whole(r"call:([^\s{]+)(\{.*\})", text)
        parts = found[2].split(quote)
        parts[0::2] = [re.sub(r'([{,]\s*)([^\s{}\[\],:"]+)\s*:', r'\1"\2":', part) for part in parts[0::2]]
        parts[1::2] = [json.dumps(part) for part in parts[1::2]]
        return [Call(found[1], json_object("".join(parts)))]

    return CallFormat(name, opener, closer, read, markers=(quote,))


def _deepseek_token(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def _deepseek(name: str, call: str, pattern: str, separator: str) -> CallFormat:
    """In `call` and `pattern`, SEPARATOR stands for the token between a call's parts."""
    begin, middle, end = map(_deepseek_token, ("tool call begin", "tool sep", "tool call end"))
    pattern = re.escape(begin) + pattern.replace("SEPARATOR", re.escape(middle))

    def read(text: str, schemas: Schemas) -> list[Call]:
        calls = [_whole(pattern, one) for one in _whole(f"(.*){re.escape(end)}", text)[1].split(end)]
        return [Call(found[1], json_object(found[2])) for found in calls]

    opener, closer = _deepseek_token("tool calls begin"), _deepseek_token("tool calls end")
    return CallFormat(name, opener, closer, read, begin + call.replace("SEPARATOR", middle) + end, separator)


def _read_harmony(text: str, schemas: Schemas) -> list[Call]:
    header, _, body = text.partition("<|message|>")
    return [Call(_whole(r".*?\bto=(?:functions\.)?([^\s<]+).*", header)[1], json_object(body))]


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'

# Qwen 2.5 and 3, and many others. It is also what a model whose template knows no tools is asked to write.
GENERIC = CallFormat("hermes", "<tool_call>", "</tool_call>", _read_objects, f"\n{_OBJECT}\n", gap="\n")
HARMONY = CallFormat(
    "gpt-oss",
    "<|channel|>commentary",
    "",
    _read_harmony,
    " to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    markers=("<|start|>", "<|end|>", "<|call|>"),
    parallel=False,
)
FORMATS = (
    GENERIC,
    HARMONY,
    CallFormat("qwen-xml", "<tool_call>", "</tool_call>", _read_qwen_xml),
    CallFormat(
        "glm",
        "<tool_call>",
        "</tool_call>",
        _read_glm,
        markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    CallFormat("mistral", "[TOOL_CALLS]", "", _read_mistral, "NAME[ARGS]ARGUMENTS", markers=("[CALL_ID]",)),
    CallFormat("mistral-list", "[TOOL_CALLS]", "", _read_mistral_list, f"[{_OBJECT}]", parallel=False),
    _gemma("gemma", "<|tool_call>", "<tool_call|>", '<|"|>'),
    _gemma("functiongemma", "<start_function_call>", "<end_function_call>", "<escape>"),
    _deepseek("deepseek", "NAMESEPARATORARGUMENTS", r"([^\s<]+)SEPARATOR(.*)", ""),
    _deepseek(
        "deepseek-r1",
        "functionSEPARATORNAME\n```json\nARGUMENTS\n```",
        r"functionSEPARATOR(\S+)\s*```json(.*)```",
        "\n",
    ),
    CallFormat("llama", "", "", _read_llama, '{"name": "NAME", "parameters": ARGUMENTS}', parallel=False),
)

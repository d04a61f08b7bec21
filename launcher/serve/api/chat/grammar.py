"""Grammars, in llguidance's Lark dialect, that hold an answer to a JSON schema or to its tools' parameters."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import llguidance

from launcher.serve.api.chat.calls import HARMONY
from launcher.serve.api.chat.parser import Syntax
from launcher.serve.api.errors import ApiError
from launcher.serve.api.validation import depth

LARGEST_SCHEMAS = 100_000  # characters of JSON, for all that one request enforces
DEEPEST_SCHEMA = 40  # objects and arrays inside each other
MOST_PROPERTIES = 1000  # of one object; the time to compile it grows with their square

# With free white space a small model writes it without end. This spacing is also that of chat templates, so a call
# that a client sends back is found in the prefix cache.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_FORMATS = {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"}
_ANY = "(?s:.*)"

Schema = Mapping[str, Any]


def answer_grammar(
    syntax: Syntax,
    added_tokens: Mapping[str, int],
    *,
    schema: Schema | None,
    held: Collection[str],
    must_call: bool,
    several: bool,
    may_think: bool,
) -> str:
    """Returns the grammar of an answer that is calls, or else text that follows `schema` if there is one.

    The tools in `held` must be called by their schemas, and the others with any JSON object.
    """
    tools = {name: _arguments(own if name in held else {}) for name, own in syntax.schemas.items()}
    _check([] if schema is None or must_call else [schema], tools)
    rules = _Rules(added_tokens)
    if tools and schema is not None and not must_call and not syntax.calls.opener:
        schema, tools = _call_or(schema, tools), {}
    answers = (
        [_calls(rules, syntax, tools, several=several, after_text=not must_call and schema is None)] if tools else []
    )
    if not must_call:
        final = rules.literal("<|channel|>final<|message|>") if syntax.calls is HARMONY else ""
        answers.append(f"{final} {_free_text(rules, syntax) if schema is None else rules.json(schema)}")
    thought = ""
    if syntax.start == "reasoning" or (syntax.start == "open" and may_think):
        thought = rules.text_until(syntax.thinking.closer)
        if syntax.calls is not HARMONY and (must_call or schema is not None):
            thought += r" /\n{1,2}/?"
        if syntax.start == "open":
            thought = f"({rules.literal(syntax.thinking.opener)} {thought})?"
    grammar = "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules.lines])
    if problem := llguidance.LLMatcher.validate_grammar(grammar):
        raise _refusal(problem, "tools" if tools else "response_format")
    return grammar


class _Rules:
    """Collects rules. Each method returns the expression that stands for what it was given."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._added = added_tokens

    def add(self, body: str, attribute: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{attribute}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        return self.add(_json_rule(schema))

    def literal(self, text: str) -> str:
        """An added token is named by its number, because no text in a grammar matches a special one."""
        pieces = self._pieces(text)
        return " ".join(
            f"<[{self._added[piece]}]>" if piece in self._added else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
        )

    def text_without(self, marker: str) -> str:
        name = f"TEXT{len(self.lines)}"
        self.lines.append(f"{name}: /{_ANY}/ & ~/{_ANY}{_pattern(marker)}{_ANY}/")
        return name

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        first, *rest = self._pieces(marker)
        if first in self._added:
            return f"{self.text_without(first)} {self.literal(marker)}"
        return f"{self.add(f'/{_ANY}{_pattern(first)}/', '[lazy]')} {self.literal(''.join(rest))}"

    def is_token(self, marker: str) -> bool:
        return self._pieces(marker)[0] in self._added

    def _pieces(self, text: str) -> list[str]:
        tokens = sorted((token for token in self._added if token in text and token.strip()), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return [piece for piece in pieces if piece]


def _calls(rules: _Rules, syntax: Syntax, tools: Mapping[str, Schema], *, several: bool, after_text: bool) -> str:
    form = syntax.calls
    choices = []
    for name, schema in tools.items():
        before, after = form.around_arguments(name)
        choices.append(f"{rules.literal(before)} {rules.json(schema)} {rules.literal(after)}")
    call = rules.add(" | ".join(choices))
    opener, closer = rules.literal(form.opener), rules.literal(form.closer)
    first = rules.text_until(form.opener) if after_text and form.opener and form is not HARMONY else opener
    if not (several and form.parallel):
        return f"{first} {call} {closer}"
    if form.separator is not None:
        return f"{first} {call} ({rules.literal(form.separator)} {call})* {closer}"
    return f"{first} {call} {closer} ({rules.literal(form.gap)} {opener} {call} {closer})*"


def _call_or(schema: Schema, tools: Mapping[str, Schema]) -> Schema:
    """Llama's calls are bare JSON, and llguidance can tell them from a JSON answer only inside one schema."""
    choices: list[Schema] = [{**schema, "$id": "answer"}]  # with an $id, a schema's references stay its own
    for number, (name, own) in enumerate(tools.items()):
        properties = {"name": {"const": name}, "parameters": {**own, "$id": f"tool{number}"}}
        choices.append(_arguments({"properties": properties, "required": list(properties)}))
    return {"anyOf": choices}


def _free_text(rules: _Rules, syntax: Syntax) -> str:
    opener = syntax.calls.opener
    if not opener:
        return rf"/\s*[^{{\s]{_ANY}/"
    # Where the opener is plain text, the lazy rule that leads to a call takes over as soon as it is written.
    return rules.text_without(opener) if rules.is_token(opener) else f"/{_ANY}/"


def _arguments(schema: Schema) -> Schema:
    """Arguments are an object. Keys that the tool does not name are left out, or a small model invents them forever."""
    named, required = schema.get("properties"), schema.get("required", [])
    plain = isinstance(named, dict) and isinstance(required, list) and set(schema) <= _PLAIN_OBJECT
    closed = plain and all(isinstance(key, str) and key in schema["properties"] for key in required)
    return {**schema, "type": "object", **({"additionalProperties": False} if closed else {})}


def _check(answers: list[Schema], tools: Mapping[str, Schema]) -> None:
    labelled = [("response_format", "the schema", schema) for schema in answers]
    labelled += [("tools", f"the schema of {name!r}", schema) for name, schema in tools.items()]
    size = 0
    for param, label, schema in labelled:
        size += len(json.dumps(schema))
        if size > LARGEST_SCHEMAS:
            raise ApiError(400, f"the schemas to enforce are longer than {LARGEST_SCHEMAS} characters", param)
        if depth(schema) > DEEPEST_SCHEMA:
            raise ApiError(400, f"{label} is nested more than {DEEPEST_SCHEMA} levels deep", param)
        if _most_properties(schema) > MOST_PROPERTIES:
            raise ApiError(400, f"{label} has an object with more than {MOST_PROPERTIES} properties", param)
    for param, label, schema in labelled:
        if problem := llguidance.LLMatcher.validate_grammar(f"start: {_json_rule(schema)}"):
            raise _refusal(problem, param, label)


def _most_properties(value: Any) -> int:
    if isinstance(value, list):
        return max(map(_most_properties, value), default=0)
    if not isinstance(value, dict):
        return 0
    named = [value.get(key) for key in ("properties", "required")]
    return max([_most_properties(list(value.values())), *(len(one) for one in named if isinstance(one, dict | list))])


def _refusal(problem: str, param: str, label: str = "the schemas") -> ApiError:
    reason = problem.splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
    return ApiError(400, f"{label} cannot be enforced: {reason[:300]}", param, "invalid_json_schema")


def _json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**_without_unknown_formats(schema), "x-guidance": _SPACING})


def _without_unknown_formats(value: Any) -> Any:
    """A format such as pydantic's "path" only describes a string, but llguidance refuses one that it does not know."""
    if isinstance(value, list):
        return [_without_unknown_formats(one) for one in value]
    if not isinstance(value, dict):
        return value
    return {
        key: inner if key in ("const", "enum") else _without_unknown_formats(inner)
        for key, inner in value.items()
        if not (key == "format" and isinstance(inner, str) and inner not in _FORMATS)
    }


def _pattern(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)

"""Splits an answer into reasoning, text and tool calls while it is written.

What looks like a call but cannot be read as one is passed on as text, and a closing marker inside an argument does not
end its call. transformers' ResponseParser raises in both cases.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from launcher.serve.api.chat.calls import HARMONY, Call, CallFormat, Schemas
from launcher.serve.text import partial_match


class Text(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | Call


class Thinking(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class Syntax:
    """How one request's answer is written."""

    calls: CallFormat
    schemas: Schemas  # of the tools that it may call
    thinking: Thinking
    start: Literal["open", "reasoning", "content"]  # where the prompt ends; "open" is before either has begun
    in_json: bool = False  # its text is JSON, so a marker in it belongs to a string

    def parser(self) -> "Parser | HarmonyParser":
        return HarmonyParser(self) if self.calls is HARMONY else Parser(self)

    def markers(self) -> str:
        """Returns a text that holds every special token that the parser must see."""
        calls = self.calls
        parsed = self.schemas or calls is HARMONY
        own = (calls.opener, calls.closer, calls.call or "", *calls.markers) if parsed else ()
        return " ".join((*self.thinking, *own))


class Parser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._state: Literal["open", "reasoning", "content", "call"] = syntax.start
        self._buffer = ""
        self._tried = 0  # in a call: how much of the buffer is known to hold no end of it
        self._space = ""  # before the call that is being read
        self._after_marker = syntax.start == "reasoning"  # white space around a marker is no part of any text
        self._has_content = False
        self._has_calls = False

    @property
    def reasoning(self) -> bool:
        return self._state == "reasoning"

    def feed(self, text: str) -> Iterator[Part]:
        self._buffer += text
        steps = {"open": self._open, "reasoning": self._reasoning, "content": self._content, "call": self._call}
        state = None
        while state != self._state:
            state = self._state
            if self._after_marker:
                self._buffer = self._buffer.lstrip()
            yield from steps[state]()

    def finish(self) -> Iterator[Part]:
        if self._state == "call":
            # Many models leave out the last closer.
            calls: list[Part] = [*self._read(self._buffer)]
            yield from calls or [Text("content", self._space + self._syntax.calls.opener + self._buffer)]
        elif self._buffer:
            yield Text("reasoning" if self.reasoning else "content", self._buffer)

    def _open(self) -> Iterator[Part]:
        opener, begun = self._syntax.thinking.opener, self._buffer.lstrip()
        if begun.startswith(opener):
            self._enter("reasoning", begun[len(opener) :])
        elif not opener.startswith(begun):
            self._state = "content"
        yield from ()

    def _reasoning(self) -> Iterator[Part]:
        text, rest = self._until(self._syntax.thinking.closer)
        if text:
            self._after_marker = False
            yield Text("reasoning", text)
        if rest is not None:
            self._enter("content", rest)

    def _content(self) -> Iterator[Part]:
        opener, space, rest = self._syntax.calls.opener, "", None
        only_at_start = self._syntax.in_json or not opener
        if not self._syntax.schemas or (only_at_start and self._has_content):
            text, self._buffer = self._buffer, ""
        elif opener:
            whole = self._buffer
            text, rest = self._until(opener, at_start=only_at_start)
            space = whole[len(text) : whole.find(opener)]
        else:
            begun = self._buffer.lstrip("; \n" if self._has_calls else " \n")
            text, rest = ("", begun) if begun.startswith("{") else (self._buffer if begun else "", None)
            self._buffer = self._buffer[len(text) :]
        if text:
            self._after_marker, self._has_content = False, True
            yield Text("content", text)
        if rest is not None:
            self._state, self._buffer, self._tried, self._space, self._after_marker = "call", rest, 0, space, False

    def _call(self) -> Iterator[Part]:
        closer = self._syntax.calls.closer
        ends = re.compile(re.escape(closer) if closer else r"(?<=[}\]])")
        for end in ends.finditer(self._buffer, self._tried):
            if calls := self._read(self._buffer[: end.start()]):
                self._has_calls = True
                self._enter("content", self._buffer[end.end() :])
                yield from calls
                return
        self._tried = max(0, len(self._buffer) - len(closer) + 1)

    def _read(self, text: str) -> list[Call]:
        try:
            return self._syntax.calls.read(text, self._syntax.schemas)
        except ValueError:
            return []

    def _until(self, marker: str, *, at_start: bool = False) -> tuple[str, str | None]:
        """Takes the text before the marker, and what follows it if it has come. Keeps back what may lead up to it."""
        text, found, rest = self._buffer.partition(marker)
        if not found:
            text = text[: partial_match(text, [marker])]
        if at_start and text.strip():
            text, self._buffer = self._buffer, ""
            return text, None
        text = text.rstrip()
        self._buffer = self._buffer[len(text) :]
        return text, rest if found else None

    def _enter(self, state: Literal["reasoning", "content"], rest: str) -> None:
        self._state, self._buffer, self._after_marker = state, rest, True


class HarmonyParser:
    """For gpt-oss, whose answer is a row of messages. Each has a header that names its channel or a tool."""

    _END = re.compile(r"<\|(?:end|call)\|>")

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._header: str | None = "final" if syntax.start == "content" else None
        self._buffer = ""

    @property
    def reasoning(self) -> bool:
        return self._header is not None and "analysis" in self._header and "to=" not in self._header

    def feed(self, text: str) -> Iterator[Part]:
        self._buffer += text
        while True:
            if self._header is None:
                if "<|message|>" not in self._buffer:
                    return
                self._header, self._buffer = self._buffer.split("<|message|>", 1)
            if self._syntax.in_json and "final" in self._header:
                yield from self._take(len(self._buffer))
                return
            end = self._END.search(self._buffer)
            if not end:
                if "to=" not in self._header:
                    yield from self._take(partial_match(self._buffer, ["<|end|>", "<|call|>"]))
                return
            yield from self._take(end.start())
            self._header, self._buffer = None, self._buffer[len(end[0]) :]

    def finish(self) -> Iterator[Part]:
        if self._header is None and "<|" in self._buffer:  # it was cut off in a header
            return
        yield from self._take(len(self._buffer))

    def _take(self, length: int) -> Iterator[Part]:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        try:
            calls = HARMONY.read(f"{self._header}<|message|>{text}", {}) if self._syntax.schemas else []
        except ValueError:
            calls = []
        yield from calls
        if text and not calls:
            yield Text("reasoning" if self.reasoning else "content", text)

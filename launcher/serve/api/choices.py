"""From the engine's tokens to the parts of an answer, which each route then writes in its own shape."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from launcher.serve.api.chat.calls import Call
from launcher.serve.api.chat.parser import Part, Text
from launcher.serve.api.completion import Completion
from launcher.serve.request import Output
from launcher.serve.text import Decoder

Finish = Literal["stop", "length", "tool_calls"]


class Update(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    parts: list[Part]
    output: Output
    finish: Finish | None
    stop: str | None  # the stop string that ended the choice


@dataclass
class Usage:
    prompt: int
    cached: int = 0
    generated: int = 0
    reasoning: int = 0


class Choice:
    def __init__(self, completion: Completion, index: int, usage: Usage) -> None:
        model, syntax = completion.model, completion.syntax
        self._index = index
        self._usage = usage
        self._one_call = completion.one_call
        self._counts_prompt = index % completion.copies == 0
        self._called = False
        self._parser = syntax.parser() if syntax else None
        begins_a_text = syntax is not None and syntax.start != "content"
        self._decoder = Decoder(
            model.tokenizer,
            completion.stops,
            () if begins_a_text else completion.prompts[index // completion.copies],
            special=model.special_tokens,
            shown=syntax.markers() if syntax else "",
        )

    def add(self, output: Output) -> Update:
        self._count(output)
        text = "" if output.token is None or output.finish == "stop" else self._decoder.add(output.token)
        ended = bool(output.finish or self._decoder.stopped)
        if ended:
            text += self._decoder.finish()
        parts: list[Part] = []
        for part in self._parse(text, ended):
            parts.append(part)
            self._called = self._called or isinstance(part, Call)
            if self._called and self._one_call:
                return Update(self._index, parts, output, "tool_calls", None)
        finish: Finish | None = None
        if output.finish == "length" and not self._decoder.stopped:
            finish = "length"
        elif ended:
            finish = "tool_calls" if self._called else "stop"
        return Update(self._index, parts, output, finish, self._decoder.stopped)

    def _parse(self, text: str, ended: bool) -> list[Part]:
        if self._parser is None:
            return [Text("content", text)] if text else []
        return [*self._parser.feed(text), *(self._parser.finish() if ended else ())]

    def _count(self, output: Output) -> None:
        if self._counts_prompt:
            self._usage.cached += output.cached_tokens
            self._counts_prompt = False
        if output.token is not None:
            self._usage.generated += 1
            if self._parser and self._parser.reasoning:
                self._usage.reasoning += 1

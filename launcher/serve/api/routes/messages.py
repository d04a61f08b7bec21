"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's API."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.serve.api.answer import Event, Writer
from launcher.serve.api.chat.calls import Call
from launcher.serve.api.chat.template import Message
from launcher.serve.api.choices import Update, Usage
from launcher.serve.api.completion import Completion, Stops
from launcher.serve.api.conversation import (
    ChatSettings,
    Conversation,
    Effort,
    Function,
    TextParts,
    ToolName,
    assistant_message,
    tool_call,
    tool_message,
)
from launcher.serve.api.errors import ApiError
from launcher.serve.api.model import Model
from launcher.serve.api.validation import Record

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Text(Record):
    type: Literal["text"]
    text: str


class _Thinking(Record):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Record):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Record):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextParts = ""
    is_error: bool = False


def _as_blocks(given: Any) -> Any:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Record):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def for_template(self) -> Iterator[Message]:
        texts = [block.text for block in self.content if isinstance(block, _Text)]
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        for result in results:
            yield tool_message(result.tool_use_id, f"Error: {result.content}" if result.is_error else result.content)
        if self.role == "assistant":
            thinking = "\n".join(block.thinking for block in self.content if isinstance(block, _Thinking))
            uses = [block for block in self.content if isinstance(block, _ToolUse)]
            calls = [tool_call(use.id, use.name, json.dumps(use.input)) for use in uses]
            yield assistant_message("\n".join(texts), thinking, calls)
        elif texts or not results:
            yield {"role": self.role, "content": "\n".join(texts)}


class _Tool(Record):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class _ToolChoice(Record):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingSwitch(Record):
    type: Literal["enabled", "adaptive", "disabled"]


class _Format(Record):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Record):
    effort: Effort | None = None
    format: _Format | None = None


class Request(ChatSettings):
    messages: list[_Message] = Field(min_length=1)
    system: TextParts = ""
    stop_sequences: Stops = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSwitch | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier name of output_config.format


def translate(asked: Request, model: Model) -> tuple[Completion, Writer]:
    settings = asked.model_copy(update={"stop": asked.stop_sequences or asked.stop})
    completion = _conversation(asked).completion(model, settings, asked.limit())
    completion.check("messages")
    return completion, _Writer(model.name, asked.stream)


def count_tokens(asked: Request, model: Model) -> int:
    return len(_conversation(asked).prompt(model)[1])


def _conversation(asked: Request) -> Conversation:
    choice, output = asked.tool_choice, asked.output_config.format or asked.output_format
    if choice.type == "tool" and not choice.name:
        raise ApiError(400, "tool_choice.name is missing", "tool_choice.name")
    system = [{"role": "system", "content": asked.system}] if asked.system else []
    thinking = asked.thinking.type != "disabled" if asked.thinking else None
    return Conversation(
        messages=[*system, *(one for message in asked.messages for one in message.for_template())],
        tools=[
            Function(name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict)
            for tool in asked.tools
        ],
        choice=choice.type if choice.type == "auto" or choice.type == "none" else "required",
        only=choice.name if choice.type == "tool" else None,
        parallel=not choice.disable_parallel_tool_use,
        schema=output.definition if output else None,
        variables=asked.variables(asked.output_config.effort, thinking),
    )


class _Writer:
    typed_events = True

    def __init__(self, model: str, stream: bool) -> None:
        self.id = "msg_" + secrets.token_hex(12)
        self.stream = stream
        self._model = model
        self._blocks: list[dict[str, Any]] = []
        self._ending: dict[str, str | None] = {"stop_reason": None, "stop_sequence": None}

    def begin(self, usage: Usage) -> Iterator[Event]:
        yield {"type": "message_start", "message": self.body(usage)}

    def add(self, update: Update) -> Iterator[Event]:
        for part in update.parts:
            if isinstance(part, Call):
                identifier = "toolu_" + secrets.token_hex(12)
                yield from self._start({"type": "tool_use", "id": identifier, "name": part.name, "input": {}})
                self._blocks[-1]["input"] = part.arguments
                yield self._delta({"type": "input_json_delta", "partial_json": json.dumps(part.arguments)})
                continue
            kind = "thinking" if part.kind == "reasoning" else "text"
            if not self._blocks or self._blocks[-1]["type"] != kind:
                yield from self._start({"type": kind, kind: "", **({"signature": ""} if kind == "thinking" else {})})
            self._blocks[-1][kind] += part.text
            yield self._delta({"type": f"{kind}_delta", kind: part.text})
        if update.finish == "stop" and update.stop:
            self._ending.update(stop_reason="stop_sequence", stop_sequence=update.stop)
        elif update.finish:
            self._ending.update(stop_reason=_STOP_REASONS[update.finish])

    def end(self, usage: Usage) -> Iterator[Event]:
        yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending, "usage": self.body(usage)["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Event:
        return error.anthropic_body

    def body(self, usage: Usage) -> dict[str, Any]:
        counts = {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
        }
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._blocks, **self._ending, "usage": counts}

    def _start(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self._stop()
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, delta: dict[str, str]) -> Event:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _stop(self) -> Iterator[Event]:
        if self._blocks:
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

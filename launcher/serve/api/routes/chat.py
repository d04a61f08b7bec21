"""POST /v1/chat/completions"""

import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from launcher.serve.api.answer import Event, Writer
from launcher.serve.api.chat.calls import Call
from launcher.serve.api.chat.template import Message
from launcher.serve.api.choices import Update, Usage
from launcher.serve.api.completion import Alternatives, Completion, Limit
from launcher.serve.api.conversation import (
    ANY_OBJECT,
    ChatSettings,
    Conversation,
    Effort,
    Function,
    TextParts,
    assistant_message,
    tool_call,
    tool_message,
)
from launcher.serve.api.errors import ApiError
from launcher.serve.api.model import Model
from launcher.serve.api.routes.envelope import ChoiceSettings, ChoiceWriter, finite
from launcher.serve.api.validation import Record


class _CalledFunction(Record):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(Record):
    id: str = ""
    function: _CalledFunction

    def for_template(self) -> dict[str, Any]:
        given = self.function.arguments
        return tool_call(self.id, self.function.name, given if isinstance(given, str) else json.dumps(given))


class _Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextParts = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _complete(self) -> "_Message":
        if any((self.model_extra or {}).get(key) for key in ("function_call", "audio")):
            raise ValueError("'function_call' and 'audio' are not supported")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("'content' is missing")
        return self

    def for_template(self) -> Message:
        name = {"name": self.name} if self.name is not None else {}
        if self.role == "assistant":
            calls = [call.for_template() for call in self.tool_calls]
            return {**assistant_message(self.content, self.reasoning_content or self.reasoning, calls), **name}
        if self.role == "tool":
            return {**tool_message(self.tool_call_id, self.content), **name}
        return {"role": "user" if self.role == "user" else "system", "content": self.content, **name}


class _Tool(Record):
    type: Literal["function"] = "function"
    function: Function


class _JsonSchema(Record):
    definition: dict[str, Any] = Field(ANY_OBJECT, alias="schema")


class _Format(Record):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    definition: dict[str, Any] = Field(ANY_OBJECT, alias="schema")  # where llama.cpp's clients put it

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and not self.json_schema and "definition" not in self.model_fields_set:
            raise ApiError(400, "response_format.json_schema is missing", "response_format.json_schema")
        return None if self.type == "text" else (self.json_schema or self).definition


class Request(ChoiceSettings, ChatSettings):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: Limit | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format.model_validate({"type": "text"})
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    continue_final_message: bool = True
    add_generation_prompt: bool = True


def translate(asked: Request, model: Model) -> tuple[Completion, Writer]:
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true", "top_logprobs")
    if not asked.add_generation_prompt and asked.messages[-1].role != "assistant":
        problem = "'add_generation_prompt' can be false only after an assistant message"
        raise ApiError(400, problem, "add_generation_prompt")
    choice = asked.tool_choice
    conversation = Conversation(
        messages=[message.for_template() for message in asked.messages],
        tools=[tool.function for tool in asked.tools],
        choice=choice if isinstance(choice, str) else "required",
        only=None if isinstance(choice, str) else choice.function.name,
        parallel=asked.parallel_tool_calls,
        schema=asked.response_format.answer_schema(),
        variables=asked.variables(asked.reasoning_effort),
        may_continue=asked.continue_final_message,
    )
    logprobs = asked.top_logprobs if asked.logprobs else None
    completion = conversation.completion(model, asked, asked.limit("max_completion_tokens"), asked.n, logprobs)
    completion.check("messages")
    return completion, _Writer(asked, completion)


class _Writer(ChoiceWriter):
    def __init__(self, asked: Request, completion: Completion) -> None:
        super().__init__(asked, completion, "chatcmpl-", "chat.completion.chunk" if asked.stream else "chat.completion")
        self._model = completion.model
        for index in range(asked.n):
            message = {"role": "assistant", "content": "", "refusal": None}
            logprobs: dict[str, Any] | None = {"content": [], "refusal": None} if asked.logprobs else None
            self.choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": None})

    def begin(self, usage: Usage) -> Iterator[Event]:
        for index in range(len(self.choices)):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def add(self, update: Update) -> Iterator[Event]:
        choice = self.choices[update.choice]
        message = choice["message"]
        deltas: list[dict[str, Any]] = []
        for part in update.parts:
            if isinstance(part, Call):
                arguments = json.dumps(part.arguments, ensure_ascii=False)
                call = tool_call("call_" + secrets.token_hex(12), part.name, arguments)
                deltas.append({"tool_calls": [{"index": len(message.setdefault("tool_calls", [])), **call}]})
                message["tool_calls"].append(call)
            else:
                key = "reasoning_content" if part.kind == "reasoning" else "content"
                message[key] = message.get(key, "") + part.text
                deltas.append({key: part.text})
        score = update.output.logprobs
        if score and update.output.finish != "stop":
            top = [self._scored(*pair) for pair in score.top]
            entry = {**self._scored(score.token, score.logprob), "top_logprobs": top}
            choice["logprobs"]["content"].append(entry)
            yield self._delta(update.choice, deltas.pop(0) if deltas else {}, {"content": [entry], "refusal": None})
        for delta in deltas:
            yield self._delta(update.choice, delta)
        if update.finish:
            choice["finish_reason"] = update.finish
            if "tool_calls" in message:
                message["content"] = message["content"] or None
            yield self._delta(update.choice, {}, finish=update.finish)

    def _delta(self, index: int, delta: dict[str, Any], logprobs: Any = None, finish: str | None = None) -> Event:
        return self.chunk({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish})

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._model.spelling(token)
        return {"token": spelling.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelling)}

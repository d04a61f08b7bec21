"""POST /v1/responses. Nothing is stored, so each request carries its whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.serve.api.answer import Writer
from launcher.serve.api.chat.template import Message
from launcher.serve.api.completion import Completion, Limit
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
from launcher.serve.api.routes.response_events import ResponseWriter
from launcher.serve.api.validation import Record


class _Message(Record):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: TextParts


class _Reasoning(Record):
    type: Literal["reasoning"]
    content: TextParts = ""
    summary: TextParts = ""


class _FunctionCall(Record):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(Record):
    type: Literal["function_call_output"]
    call_id: str
    output: TextParts


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Reasoning | _FunctionCall | _FunctionOutput, Field(discriminator="type")]


class _Tool(Function):
    type: Literal["function"]


class _Named(Record):
    type: Literal["function"]
    name: str


class _Format(Record):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: dict[str, Any] | None = Field(None, alias="schema")


class _TextOptions(Record):
    format: _Format = _Format.model_validate({})
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Record):
    effort: Effort | None = None


class Request(ChatSettings):
    input: Annotated[list[_Item], BeforeValidator(_as_items)] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: list[Annotated[_Tool, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    truncation: Literal["disabled", "auto"] = "disabled"
    include: list[str] = Field(default_factory=list)


def translate(asked: Request, model: Model) -> tuple[Completion, Writer]:
    choice, output = asked.tool_choice, asked.text.format
    if output.type == "json_schema" and output.definition is None:
        raise ApiError(400, "text.format.schema is missing", "text.format.schema")
    if "message.output_text.logprobs" in asked.include:
        raise ApiError(
            400, "this route gives no logprobs; use /v1/chat/completions", "include", "unsupported_parameter"
        )
    conversation = Conversation(
        messages=_messages(asked),
        tools=asked.tools,
        choice=choice if isinstance(choice, str) else "required",
        only=None if isinstance(choice, str) else choice.name,
        parallel=asked.parallel_tool_calls,
        schema={"text": None, "json_object": ANY_OBJECT, "json_schema": output.definition}[output.type],
        variables=asked.variables(asked.reasoning.effort),
    )
    completion = conversation.completion(model, asked, asked.limit("max_output_tokens"))
    completion.check("input")
    echoed = {
        "model": model.name,
        "instructions": asked.instructions,
        "max_output_tokens": completion.max_tokens,
        "temperature": asked.temperature,
        "top_p": asked.top_p,
        "tools": [
            {"type": "function", **tool.for_template()["function"], "strict": tool.strict} for tool in asked.tools
        ],
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", "name": choice.name},
        "parallel_tool_calls": asked.parallel_tool_calls,
    }
    return completion, ResponseWriter(echoed, asked.stream)


def _messages(asked: Request) -> list[Message]:
    """One answer is several items, for its reasoning, its text and each call. A template takes it as one message."""
    messages: list[Message] = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    for item in asked.input:
        if isinstance(item, _FunctionOutput):
            messages.append(tool_message(item.call_id, item.output))
        elif isinstance(item, _Message) and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(assistant_message())
            answer = messages[-1]
            if isinstance(item, _FunctionCall):
                answer.setdefault("tool_calls", []).append(tool_call(item.call_id, item.name, item.arguments))
            elif isinstance(item, _Message):
                answer["content"] = "\n".join(filter(None, [answer["content"], item.content]))
            elif item.content or item.summary:
                answer["reasoning_content"] = item.content or item.summary
    return messages

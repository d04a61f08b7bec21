"""A chat as all three chat routes describe it, and how it becomes a completion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launcher.serve.api.chat.calls import HARMONY
from launcher.serve.api.chat.grammar import answer_grammar
from launcher.serve.api.chat.parser import Syntax
from launcher.serve.api.chat.template import ChatTemplate, Message
from launcher.serve.api.completion import Completion, Settings
from launcher.serve.api.errors import ApiError
from launcher.serve.api.model import Model
from launcher.serve.api.validation import Record


def _joined(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in given]
    strings = [text for text in texts if isinstance(text, str)]
    if len(strings) < len(texts):
        raise ValueError("must be a string or a list of text parts; images, audio and files are not supported")
    # Claude Code sends this as a part of the system prompt. It differs in each request, which defeats the prefix cache.
    return "\n".join(text for text in strings if not text.startswith("x-anthropic-billing-header:"))


TextParts = Annotated[str, BeforeValidator(_joined)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ANY_OBJECT = {"type": "object"}


class Function(Record):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class ChatSettings(Settings):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def variables(self, effort: str | None, thinking: bool | None = None) -> dict[str, Any]:
        """Returns the template's variables. Templates have two names for the switch."""
        variables: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
        if thinking is None and effort:
            thinking = effort != "none"
        if thinking is not None:
            variables.update(enable_thinking=thinking, thinking=thinking)
        return {**variables, **self.chat_template_kwargs}


def assistant_message(content: str = "", reasoning: str = "", calls: Sequence[dict[str, Any]] = ()) -> Message:
    """Templates test for the presence of keys, so empty ones are left out."""
    optional = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": content, **{key: value for key, value in optional.items() if value}}


def tool_call(identifier: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_message(identifier: str, content: str) -> Message:
    return {"role": "tool", "tool_call_id": identifier, "content": content}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Sequence[Function] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # the one tool that must be called
    parallel: bool = True
    schema: dict[str, Any] | None = None  # of the answer's text
    variables: dict[str, Any] = field(default_factory=dict)
    may_continue: bool = True  # a closing assistant message is the start of the answer

    def prompt(self, model: Model) -> tuple[str, list[int]]:
        tools = [] if self.choice == "none" else [tool.for_template() for tool in self.tools]
        messages = self.messages[:-1] if self._ends_with_empty_answer else self.messages
        text = _template(model).render(messages, tools, self.variables, continued=self._continued)
        return text, model.tokenizer.encode(text, add_special_tokens=False)

    def completion(
        self, model: Model, settings: Settings, max_tokens: int | None, copies: int = 1, logprobs: int | None = None
    ) -> Completion:
        template, offered = _template(model), self._offered()
        text, tokens = self.prompt(model)
        constrained = self._constrained
        start: Literal["open", "reasoning", "content"] = "content" if self._continued else "open"
        if text.rstrip().endswith(template.thinking.opener) and template.calls is not HARMONY:
            start = "reasoning"
        syntax = Syntax(
            calls=template.calls.with_json() if constrained else template.calls,
            schemas={tool.name: tool.parameters for tool in offered},
            thinking=template.thinking,
            start=start,
            in_json=self.schema is not None,
        )
        several = self.parallel and self.only is None
        grammar = None
        if constrained:
            grammar = answer_grammar(
                syntax,
                model.added_tokens,
                schema=self.schema,
                held=[tool.name for tool in offered if tool.strict or self._must_call],
                must_call=self._must_call,
                several=several,
                may_think=template.calls is HARMONY
                or (template.thinks and not text.rstrip().endswith(template.thinking.closer)),
            )
        sampling = settings.sampling(model)._replace(grammar=grammar, logprobs=logprobs)
        return Completion(model, [tokens], max_tokens, sampling, settings.stop, copies, syntax, one_call=not several)

    def _offered(self) -> list[Function]:
        """Returns the tools that the answer may call."""
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise ApiError(400, "two tools have the same name", "tools")
        offered = [tool for tool in self.tools if self.choice != "none" and self.only in (None, tool.name)]
        if self._must_call and not offered:
            wanted = f"a call of {self.only!r}" if self.only else "a tool call"
            raise ApiError(400, f"'tool_choice' asks for {wanted}, but 'tools' has no such tool", "tool_choice")
        return offered

    @property
    def _must_call(self) -> bool:
        return self.choice == "required" or self.only is not None

    @property
    def _constrained(self) -> bool:
        strict = self.choice != "none" and any(tool.strict for tool in self.tools)
        return self._must_call or self.schema is not None or strict

    @property
    def _ends_with_answer(self) -> bool:
        return self.messages[-1]["role"] == "assistant" and "tool_calls" not in self.messages[-1]

    @property
    def _ends_with_empty_answer(self) -> bool:
        return self._ends_with_answer and not self.messages[-1]["content"] and len(self.messages) > 1

    @property
    def _continued(self) -> bool:
        """An answer that must be one JSON value or a call is written whole, in a turn of its own."""
        whole = self._must_call or self.schema is not None
        return self.may_continue and self._ends_with_answer and bool(self.messages[-1]["content"]) and not whole


def _template(model: Model) -> ChatTemplate:
    if not model.template:
        raise ApiError(400, f"{model.name} has no chat template; use /v1/completions", "messages", "no_chat_template")
    return model.template

"""From a request's JSON to tokens and settings. What would change the answer is honoured or refused, never ignored."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

import jinja2

from launcher.serve.api.errors import ApiError
from launcher.serve.step import Sampling

_COMMON = {"model", "max_tokens", "temperature", "top_p", "seed", "stop", "stream", "stream_options"}
_CHAT = {*_COMMON, "messages", "max_completion_tokens"}
_COMPLETION = {*_COMMON, "prompt"}
_NO_EFFECT = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Not supported, but accepted with the values that turn them off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_k": (0, -1),
    "top_logprobs": (0,),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MOST_STOPS, _LONGEST_STOP = 16, 1000


@dataclass(frozen=True)
class Model:
    name: str
    tokenizer: Any
    context: int
    vocabulary: int


@dataclass(frozen=True)
class Completion:
    chat: bool
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stops: list[str]
    stream: bool
    stream_usage: bool


def parse(raw: bytes, model: Model, *, chat: bool) -> Completion:
    body = _json_object(raw)
    if body.get("model", model.name) != model.name:
        message = f"the model {body['model']!r} is not served here; use {model.name!r}"
        raise ApiError(404, message, "model", "model_not_found")
    _refuse_unsupported(body, _CHAT if chat else _COMPLETION)
    sampling = Sampling(
        _number(body, "temperature", 0, 2, 1.0),
        _number(body, "top_p", 0, 1, 1.0),
        _typed(body, "seed", int, "a whole number", secrets.randbits(63)),
    )
    prompt = _chat_prompt(body, model) if chat else _plain_prompt(body, model)
    options = _typed(body, "stream_options", dict, "an object", {})
    return Completion(
        chat=chat,
        prompt=prompt,
        max_tokens=_max_tokens(body, len(prompt), model.context, chat=chat),
        sampling=sampling,
        stops=_stops(body),
        stream=_typed(body, "stream", bool, "true or false", False),
        stream_usage=bool(options.get("include_usage")),
    )


def _json_object(raw: bytes) -> dict[str, Any]:
    try:
        body = json.loads(raw)
        json.dumps(body, ensure_ascii=False).encode()  # JSON can spell lone surrogates, which no tokenizer takes
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {key: value for key, value in body.items() if value is not None}


def _refuse_unsupported(body: dict[str, Any], supported: set[str]) -> None:
    for key, value in body.items():
        # For /v1/completions, logprobs=0 does ask for something; and 0 == False.
        neutral = value is False if key == "logprobs" else value in _NEUTRAL.get(key, ())
        if key not in supported and key not in _NO_EFFECT and not neutral:
            other = f", or set it to {json.dumps(_NEUTRAL[key][0])}" if key in _NEUTRAL else ""
            raise ApiError(400, f"{key!r} is not supported: leave it out{other}", key, "unsupported_parameter")


def _typed(body: dict[str, Any], key: str, kind: type, described: str, default: Any) -> Any:
    if key in body and type(body[key]) is not kind:
        raise ApiError(400, f"{key!r} must be {described}", key)
    return body.get(key, default)


def _number(body: dict[str, Any], key: str, low: float, high: float, default: float) -> float:
    value = body.get(key, default)
    if type(value) not in (int, float) or not low <= value <= high:
        raise ApiError(400, f"{key!r} must be a number from {low} to {high}", key)
    return float(value)


def _stops(body: dict[str, Any]) -> list[str]:
    stops = body.get("stop", [])
    stops = stops if isinstance(stops, list) else [stops]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops):
        raise ApiError(400, f"'stop' takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters", "stop")
    return [stop for stop in stops if stop]


def _max_tokens(body: dict[str, Any], prompt: int, context: int, *, chat: bool) -> int:
    key = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    room = max(context - prompt, 1)
    wanted: int = _typed(body, key, int, "a whole number", room if chat else min(room, 16))  # OpenAI's defaults
    if wanted < 1:
        raise ApiError(400, f"{key!r} must be at least 1", key)
    if prompt + wanted > context:
        message = f"the maximum context length is {context} tokens, but the prompt has {prompt}"
        message += f" and {key} asks for {wanted} more" if key in body else ", which leaves none for the answer"
        raise ApiError(400, message, "messages" if chat else "prompt", "context_length_exceeded")
    return wanted


def _plain_prompt(body: dict[str, Any], model: Model) -> list[int]:
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        prompt = model.tokenizer.encode(prompt)
    if not isinstance(prompt, list) or not prompt or not all(type(token) is int for token in prompt):
        raise ApiError(400, "'prompt' must be one string or one list of tokens, and not empty", "prompt")
    return _known(prompt, model, "prompt")


def _chat_prompt(body: dict[str, Any], model: Model) -> list[int]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages:
        raise ApiError(400, "'messages' must be a list of at least one message", "messages")
    if not model.tokenizer.chat_template:
        raise ApiError(400, f"{model.name} has no chat template; use /v1/completions", "messages", "no_chat_template")
    conversation = [_message(message, f"messages[{number}]") for number, message in enumerate(messages)]
    try:
        text = model.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:
        raise ApiError(400, f"the model's chat template refuses these messages: {error}", "messages") from None
    return _known(model.tokenizer.encode(text, add_special_tokens=False), model, "messages")


def _message(message: Any, where: str) -> dict[str, str]:
    if not isinstance(message, dict) or str(message.get("role")) not in _ROLES:
        raise ApiError(400, f"{where} must have one of the roles {', '.join(_ROLES)}", where)
    if any(message.get(key) for key in ("tool_calls", "function_call", "audio")):
        raise ApiError(400, f"{where}: tool calls and audio are not supported", where, "unsupported_parameter")
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ApiError(400, f"{where}.content must be a string or a list of text parts", f"{where}.content")
    name = {"name": message["name"]} if isinstance(message.get("name"), str) else {}
    return {"role": _ROLES[message["role"]], "content": "\n".join(part["text"] for part in parts), **name}


def _known(tokens: list[int], model: Model, param: str) -> list[int]:
    """A token outside the embedding would crash the first stage, and with it everyone's requests."""
    if not tokens or min(tokens) < 0 or max(tokens) >= model.vocabulary:
        raise ApiError(400, f"the prompt must consist of the model's tokens, 0 to {model.vocabulary - 1}", param)
    return tokens

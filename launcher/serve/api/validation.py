"""From a request's bytes to a checked record. What would change the answer is honoured or refused, never ignored."""

import json
import logging
from typing import Any, TypeVar

import pydantic

from launcher.serve.api.errors import ApiError

log = logging.getLogger(__name__)

DEEPEST_BODY = 100

_NO_EFFECT = {
    "cache_control",
    "cache_prompt",
    "keep_alive",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}
# Not supported, but accepted with the values that turn them off. Many are other servers', and clients send them to all.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "conversation": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": ("",),
    "guided_json": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "json_schema": ({},),
    "length_penalty": (1,),
    "logprobs": (False,),
    "mcp_servers": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "no_repeat_ngram_size": (0,),
    "previous_response_id": (),
    "prompt": (),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "tfs": (1,),
    "tfs_z": (1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_a": (0,),
    "top_logprobs": (0,),
    "top_n_sigma": (0, -1),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}


class Record(pydantic.BaseModel):
    """A part of a request. A key whose value is null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


R = TypeVar("R", bound=Record)


def read_body(raw: bytes, kind: type[R]) -> R:
    try:
        body = json.loads(raw)
        json.dumps(body, ensure_ascii=False).encode()  # JSON can spell lone surrogates, which no tokenizer takes
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    if depth(body) > DEEPEST_BODY:
        raise ApiError(400, f"the body is nested more than {DEEPEST_BODY} levels deep")
    record = validate(body, kind)
    for key, value in (record.model_extra or {}).items():
        if key in _NEUTRAL and value not in _NEUTRAL[key]:
            other = f", or set it to {json.dumps(_NEUTRAL[key][0])}" if _NEUTRAL[key] else ""
            raise ApiError(400, f"{key!r} is not supported: leave it out{other}", key, "unsupported_parameter")
    return record


def validate(body: dict[str, Any], kind: type[R]) -> R:
    try:
        return kind.model_validate(body)
    except pydantic.ValidationError as error:
        # A value that may have several types gets an error for each. The one that went deepest is about the type meant.
        found = [(_place(body, one["loc"], one["type"]), one["msg"]) for one in error.errors()[:50]]
        place, problem = max(found, key=lambda one: len(one[0]))
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)[1:200]
        raise ApiError(400, f"{param}: {problem.removeprefix('Value error, ')[:300]}", param) from None


def _place(value: Any, steps: tuple[int | str, ...], kind: str) -> list[int | str]:
    """Returns the steps that are keys and indices in the request. pydantic adds the names of types."""
    place = []
    for number, step in enumerate(steps):
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            inner = value[step]  # type: ignore[index]
            is_tag = isinstance(value, dict) and value.get("type") == step and not isinstance(inner, dict)
            if number + 1 == len(steps) or not is_tag:
                value = inner
                place.append(step)
        elif kind == "missing" and number + 1 == len(steps):
            place.append(step)
    return place


def depth(value: Any) -> int:
    levels, level = 0, [value]
    while level := [one for one in level if isinstance(one, dict | list)]:
        levels += 1
        level = [child for one in level for child in (one.values() if isinstance(one, dict) else one)]
    return levels


class UnknownKeys:
    """Warns once of each key that is ignored, for at most 100 keys."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def note(self, record: Record) -> None:
        for key in record.model_extra or {}:
            known = key in _NO_EFFECT or key in _NEUTRAL or key[:80] in self._seen
            if not known and len(self._seen) < 100:
                self._seen.add(key[:80])
                log.warning("warning: ignoring the unknown request parameter %r", key[:80])

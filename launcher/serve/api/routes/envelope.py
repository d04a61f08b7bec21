"""What OpenAI's two completion routes have in common."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from launcher.serve.api.answer import Event
from launcher.serve.api.choices import Usage
from launcher.serve.api.completion import MOST_CHOICES, Completion, Settings
from launcher.serve.api.errors import ApiError
from launcher.serve.api.validation import Record


class StreamOptions(Record):
    include_usage: bool = False


class ChoiceSettings(Settings):
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream_options: StreamOptions = StreamOptions()


class ChoiceWriter:
    """Writes everything but the choices."""

    typed_events = False

    def __init__(self, asked: ChoiceSettings, completion: Completion, prefix: str, kind: str) -> None:
        self.id = prefix + secrets.token_hex(12)
        self.stream = asked.stream
        self.choices: list[dict[str, Any]] = []
        self._stream_usage = asked.stream_options.include_usage
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": completion.model.name}

    def chunk(self, choice: dict[str, Any]) -> Event:
        return {**self._head, "choices": [choice], **({"usage": None} if self._stream_usage else {})}

    def end(self, usage: Usage) -> Iterator[Event]:
        if self._stream_usage:
            yield {**self.body(usage), "choices": []}

    def fail(self, error: ApiError) -> Event:
        return error.body

    def body(self, usage: Usage) -> dict[str, Any]:
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
        return {**self._head, "choices": self.choices, "usage": counts}


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes -9999 for a token that cannot come."""
    return logprob if logprob > -9999 else -9999.0

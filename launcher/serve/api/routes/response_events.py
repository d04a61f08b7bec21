"""The answer of /v1/responses: a list of output items, and the events that build it."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from launcher.serve.api.answer import Event
from launcher.serve.api.chat.calls import Call
from launcher.serve.api.chat.parser import Text
from launcher.serve.api.choices import Update, Usage
from launcher.serve.api.errors import ApiError


class ResponseWriter:
    typed_events = True

    def __init__(self, echoed: dict[str, Any], stream: bool) -> None:
        self.id = "resp_" + secrets.token_hex(12)
        self.stream = stream
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "store": False, **echoed}
        self._items: list[dict[str, Any]] = []
        self._part: dict[str, Any] | None = None  # of the last item, while its text grows
        self._status = "in_progress"
        self._numbers = itertools.count()

    def begin(self, usage: Usage) -> Iterator[Event]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def add(self, update: Update) -> Iterator[Event]:
        for part in update.parts:
            yield from self._call(part) if isinstance(part, Call) else self._text(part)
        if update.finish:
            self._status = "incomplete" if update.finish == "length" else "completed"

    def end(self, usage: Usage) -> Iterator[Event]:
        yield from self._close_text(self._status)
        yield self._event(self._status, response=self.body(usage))

    def fail(self, error: ApiError) -> Event:
        problem = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response={**self._response(), "status": "failed", "error": problem})

    def body(self, usage: Usage) -> dict[str, Any]:
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        return {**self._response(), "usage": counts}

    def _response(self) -> dict[str, Any]:
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return {
            **self._head,
            "status": self._status,
            "error": None,
            "incomplete_details": details,
            "output": self._items,
        }

    def _call(self, call: Call) -> Iterator[Event]:
        arguments, identifier = json.dumps(call.arguments, ensure_ascii=False), "call_" + secrets.token_hex(12)
        yield from self._open("fc_", type="function_call", call_id=identifier, name=call.name, arguments="")
        self._items[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=call.name, arguments=arguments)
        yield self._done("completed")

    def _text(self, text: Text) -> Iterator[Event]:
        kind = "reasoning_text" if text.kind == "reasoning" else "output_text"
        if not self._part or self._part["type"] != kind:
            if text.kind == "reasoning":
                yield from self._open("rs_", type="reasoning", summary=[], content=[])
                self._part = {"type": kind, "text": ""}
            else:
                yield from self._open("msg_", type="message", role="assistant", content=[])
                self._part = {"type": kind, "text": "", "annotations": [], "logprobs": []}
            self._items[-1]["content"] = [self._part]
            yield self._item_event("content_part.added", content_index=0, part=dict(self._part))
        self._part["text"] += text.text
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text.text, logprobs=[])

    def _open(self, prefix: str, **fields: Any) -> Iterator[Event]:
        yield from self._close_text("completed")
        self._items.append({"id": prefix + secrets.token_hex(12), "status": "in_progress", **fields})
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=dict(self._items[-1]))

    def _close_text(self, status: str) -> Iterator[Event]:
        part, self._part = self._part, None
        if part:
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _done(self, status: str) -> Event:
        self._items[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _item_event(self, kind: str, **fields: Any) -> Event:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

"""One completion, from the engine's tokens to the client's connection."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from launcher.serve.api.desk import Desk, Outputs
from launcher.serve.api.errors import ApiError
from launcher.serve.api.metrics import Metrics
from launcher.serve.api.parameters import Completion, Model
from launcher.serve.text import Decoder

log = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Answer:
    """An ASGI response of its own, because Starlette's notice a lost client only while they stream."""

    def __init__(self, completion: Completion, model: Model, desk: Desk, metrics: Metrics) -> None:
        self._completion = completion
        self._model = model
        self._desk = desk
        self._metrics = metrics
        self._id = ("chatcmpl-" if completion.chat else "cmpl-") + secrets.token_hex(12)
        self._created = int(time.time())
        self._began = time.monotonic()
        self._tokens = 0
        self._outcome = "disconnected"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._desk.request(self._completion) as outputs:
            self._metrics.prompt_tokens.inc(len(self._completion.prompt))
            pieces = self._pieces(outputs)
            reply = self._stream(pieces, send) if self._completion.stream else self._whole(pieces, scope, receive, send)
            replying, watching = asyncio.ensure_future(reply), asyncio.ensure_future(_disconnect(receive))
            try:
                await asyncio.wait([replying, watching], return_when=asyncio.FIRST_COMPLETED)
                if replying.done():
                    replying.result()
            finally:
                replying.cancel()
                watching.cancel()
                self._record()

    async def _pieces(self, outputs: Outputs) -> AsyncIterator[str]:
        asked = self._completion
        decoder = Decoder(self._model.tokenizer, asked.stops, context=() if asked.chat else asked.prompt)
        while True:
            output = await outputs.get()
            if isinstance(output, ApiError) or output.finish == "error":
                self._outcome = "error"
                overflow = ApiError(500, "the model's output is not a number; try another dtype")
                raise output if isinstance(output, ApiError) else overflow
            if not self._tokens:
                self._metrics.first_token.observe(time.monotonic() - self._began)
            self._tokens += 1
            self._metrics.generated_tokens.inc()
            text = "" if output.finish == "stop" else decoder.add(output.token)
            if output.finish or decoder.stopped:
                yield text + decoder.finish()
                self._outcome = "stop" if decoder.stopped else str(output.finish)
                return
            yield text

    async def _whole(self, pieces: AsyncIterator[str], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            text = "".join([piece async for piece in pieces])
        except ApiError as error:
            return await error.response()(scope, receive, send)
        content = {"message": {"role": "assistant", "content": text}} if self._completion.chat else {"text": text}
        body = self._envelope([{"index": 0, **content, "logprobs": None, "finish_reason": self._outcome}])
        await JSONResponse({**body, "usage": self._usage()})(scope, receive, send)

    async def _stream(self, pieces: AsyncIterator[str], send: Send) -> None:
        async def event(data: Any) -> None:
            # ASCII: some clients also split lines at U+2028, or decode each packet by itself.
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(data)}\n\n".encode(), "more_body": True}
            )

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            if self._completion.chat:
                await event(self._chunk({"role": "assistant", "content": ""}))
            async for piece in pieces:
                if piece:
                    await event(self._chunk({"content": piece}))
            await event(self._chunk({}, self._outcome))
            if self._completion.stream_usage:
                await event({**self._envelope([]), "usage": self._usage()})
        except ApiError as error:
            await event(error.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _chunk(self, delta: dict[str, str], finish: str | None = None) -> dict[str, Any]:
        content = {"delta": delta} if self._completion.chat else {"text": delta.get("content", "")}
        chunk = self._envelope([{"index": 0, **content, "logprobs": None, "finish_reason": finish}])
        return {**chunk, "usage": None} if self._completion.stream_usage else chunk

    def _envelope(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        chat = "chat.completion.chunk" if self._completion.stream else "chat.completion"
        kind = chat if self._completion.chat else "text_completion"
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model.name, "choices": choices}

    def _usage(self) -> dict[str, int]:
        prompt = len(self._completion.prompt)
        return {"prompt_tokens": prompt, "completion_tokens": self._tokens, "total_tokens": prompt + self._tokens}

    def _record(self) -> None:
        seconds = time.monotonic() - self._began
        self._metrics.requests.labels(self._outcome).inc()
        self._metrics.duration.observe(seconds)
        prompt = len(self._completion.prompt)
        log.info("%s: %d tokens in, %d out, %.2f s (%s)", self._id, prompt, self._tokens, seconds, self._outcome)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

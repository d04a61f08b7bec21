"""One completion, from the engine's tokens to the client's connection."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from launcher.serve.api.admission import AdmissionQueue, Outputs
from launcher.serve.api.choices import Choice, Update, Usage
from launcher.serve.api.completion import Completion
from launcher.serve.api.errors import ApiError
from launcher.serve.api.metrics import Metrics
from launcher.serve.request import FinishReason, Output

log = logging.getLogger(__name__)

# A long prompt or a long tool call sends nothing for minutes, and proxies end a stream that is silent for one.
KEEPALIVE_SECONDS = 15.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]

Outcome = Literal[FinishReason, "disconnected"]
Event = dict[str, Any]


class Writer(Protocol):
    """Writes an answer in a route's shape. It collects `body` while it makes the events of a stream."""

    id: str
    stream: bool
    typed_events: bool  # events are named by their `type`, and no [DONE] follows them

    def begin(self, usage: Usage) -> Iterable[Event]: ...
    def add(self, update: Update) -> Iterable[Event]: ...
    def end(self, usage: Usage) -> Iterable[Event]: ...
    def fail(self, error: ApiError) -> Event: ...
    def body(self, usage: Usage) -> dict[str, Any]: ...


class CompletionResponse:
    """An ASGI response of its own, because Starlette's notice a lost client only while they stream."""

    def __init__(self, completion: Completion, writer: Writer, admission: AdmissionQueue, metrics: Metrics) -> None:
        self._completion = completion
        self._writer = writer
        self._admission = admission
        self._metrics = metrics
        self._began = time.monotonic()
        self._usage = Usage(sum(map(len, completion.prompts)))
        self._outcome: Outcome = "disconnected"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admission.request(self._completion) as outputs:
            self._metrics.prompt_tokens.inc(self._usage.prompt)
            events = self._events(outputs)
            reply = self._stream(events, send) if self._writer.stream else self._whole(events, scope, receive, send)
            replying, watching = asyncio.ensure_future(reply), asyncio.ensure_future(_disconnect(receive))
            try:
                await asyncio.wait([replying, watching], return_when=asyncio.FIRST_COMPLETED)
                if replying.done():
                    replying.result()
            finally:
                replying.cancel()
                watching.cancel()
                self._record()

    async def _events(self, outputs: Outputs) -> AsyncIterator[Event]:
        asked, usage = self._completion, self._usage
        choices = {index: Choice(asked, index, usage) for index in range(len(asked.prompts) * asked.copies)}
        outcome: Outcome = "stop"
        for event in self._writer.begin(usage):
            yield event
        while choices:
            output = self._checked(await outputs.get())
            if output.request not in choices:  # it was on its way when a stop string ended the choice
                continue
            if output.token is not None:
                if not usage.generated:
                    self._metrics.first_token.observe(time.monotonic() - self._began)
                self._metrics.generated_tokens.inc()
            update = choices[output.request].add(output)
            if update.finish:
                del choices[update.choice]
                self._admission.end_choice(outputs, update.choice)
                outcome = "length" if update.finish == "length" else outcome
            for event in self._writer.add(update):
                yield event
        self._outcome = outcome
        for event in self._writer.end(usage):
            yield event

    def _checked(self, output: Output | ApiError) -> Output:
        if isinstance(output, Output) and not output.failure:
            return output
        self._outcome = "error"
        if isinstance(output, ApiError):
            raise output
        assert output.failure
        if output.failure.cause == "grammar":
            raise ApiError(400, f"the schema cannot be enforced: {output.failure.message}", code="invalid_json_schema")
        raise ApiError(500, "the model's output is not a number; try another dtype")

    async def _whole(self, events: AsyncIterator[Event], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in events:
                pass
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        await Response(json.dumps(self._writer.body(self._usage)), media_type="application/json")(scope, receive, send)

    async def _stream(self, events: AsyncIterator[Event], send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(KEEPALIVE_SECONDS)
                await write(": keep-alive\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeping = asyncio.ensure_future(keep_alive())
        try:
            async for event in events:
                await write(self._frame(event))
        except ApiError as error:
            await write(self._frame(self._writer.fail(error)))
        finally:
            keeping.cancel()
        await send({"type": "http.response.body", "body": b"" if self._writer.typed_events else b"data: [DONE]\n\n"})

    def _frame(self, event: Event) -> str:
        # ASCII: some clients also split lines at U+2028, or decode each packet by itself.
        return (f"event: {event['type']}\n" if self._writer.typed_events else "") + f"data: {json.dumps(event)}\n\n"

    def _record(self) -> None:
        seconds, usage = time.monotonic() - self._began, self._usage
        self._metrics.requests.labels(self._outcome).inc()
        self._metrics.duration.observe(seconds)
        line = "%s: %d tokens in, %d out, %.2f s (%s)"
        log.info(line, self._writer.id, usage.prompt, usage.generated, seconds, self._outcome)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

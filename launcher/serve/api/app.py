"""The routes."""

import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from launcher.serve.api.admission import AdmissionQueue
from launcher.serve.api.answer import CompletionResponse, Writer
from launcher.serve.api.completion import Completion, Settings
from launcher.serve.api.errors import ApiError
from launcher.serve.api.metrics import Metrics
from launcher.serve.api.model import Model
from launcher.serve.api.origins import OriginGuard
from launcher.serve.api.routes import chat, completions, messages, responses
from launcher.serve.api.validation import UnknownKeys, read_body

S = TypeVar("S", bound=Settings)

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/api.js": ("api.js", "text/javascript"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/pipeline.js": ("pipeline.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class ApiApp:
    def __init__(
        self, model: Model, admission: AdmissionQueue, metrics: Metrics, key: str | None, origins: Sequence[str]
    ) -> None:
        self._model = model
        self._admission = admission
        self._metrics = metrics
        self._key = key
        self._origins = origins
        self._started = int(time.time())
        self._largest_body = max(2**20, 32 * model.context)
        self._unknown = UnknownKeys()

    def application(self) -> ASGIApp:
        routes = [
            *(_file_route(path, name, kind) for path, (name, kind) in _PAGE.items()),
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
            Route("/pipeline", self._pipeline),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            self._answering("/v1/completions", completions.Request, completions.translate),
            self._answering("/v1/chat/completions", chat.Request, chat.translate),
            self._answering("/v1/responses", responses.Request, responses.translate),
            self._answering("/v1/messages", messages.Request, messages.translate),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
        ]
        failures = (ApiError, HTTPException, ClientDisconnect, Exception)
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, self._explain))
        return OriginGuard(app, self._origins, has_key=bool(self._key))

    def _answering(self, path: str, kind: type[S], translate: Callable[[S, Model], tuple[Completion, Writer]]) -> Route:
        async def answer(request: Request) -> CompletionResponse:
            completion, writer = await run_in_threadpool(translate, await self._read(request, kind), self._model)
            return CompletionResponse(completion, writer, self._admission, self._metrics)

        return Route(path, answer, methods=["POST"])

    async def _count_tokens(self, request: Request) -> Response:
        asked = await self._read(request, messages.Request)
        return JSONResponse({"input_tokens": await run_in_threadpool(messages.count_tokens, asked, self._model)})

    async def _health(self, request: Request) -> Response:
        failure = self._admission.failure
        return failure.response(request.url.path) if failure else JSONResponse({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(self._metrics.render(), media_type="text/plain; version=0.0.4")

    async def _pipeline(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"model": self._model.name, "context": self._model.context, **self._metrics.pipeline()})

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        self._authorise(request)
        self._model.check_name(request.path_params["name"])
        return JSONResponse(self._card())

    async def _read(self, request: Request, kind: type[S]) -> S:
        self._authorise(request)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._largest_body:
                raise ApiError(413, f"the body is larger than {self._largest_body} bytes", code="request_too_large")
        asked = await run_in_threadpool(read_body, bytes(body), kind)
        self._model.check_name(asked.model)
        self._unknown.note(asked)
        return asked

    async def _explain(self, request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {path}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the body is incomplete")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "internal error; see the server's log")
        if request.method == "POST":
            self._metrics.requests.labels("refused").inc()
        return error.response(path)

    def _authorise(self, request: Request) -> None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        key = (self._key or "").encode()
        if key and not any(secrets.compare_digest(one.strip().encode("latin-1"), key) for one in given):
            raise ApiError(401, "wrong or missing API key; send 'Authorization: Bearer KEY'", code="invalid_api_key")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._model.name, "object": "model", "created": self._started, "owned_by": "ddpctl"}
        return {**card, "max_model_len": self._model.context}


def _file_route(path: str, name: str, kind: str) -> Route:
    content = (Path(__file__).with_name("page") / name).read_bytes()

    async def send(request: Request) -> Response:
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return Route(path, send)

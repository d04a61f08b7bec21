"""The routes."""

import secrets
import time
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from launcher.serve.api.answer import Answer
from launcher.serve.api.desk import Desk
from launcher.serve.api.errors import ApiError
from launcher.serve.api.metrics import Metrics
from launcher.serve.api.parameters import Model, parse


class Api:
    def __init__(self, model: Model, desk: Desk, metrics: Metrics, key: str | None) -> None:
        self._model = model
        self._desk = desk
        self._metrics = metrics
        self._key = key
        self._started = int(time.time())
        self._largest_body = max(2**20, 32 * model.context)

    def application(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/completions", self._complete, methods=["POST"]),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        failures = (ApiError, HTTPException, ClientDisconnect, Exception)
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, self._explain))

    async def _health(self, request: Request) -> Response:
        return self._desk.failure.response() if self._desk.failure else JSONResponse({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        self._authorise(request)
        return Response(self._metrics.render(), media_type="text/plain; version=0.0.4")

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def _one_model(self, request: Request) -> Response:
        self._authorise(request)
        if request.path_params["name"] != self._model.name:
            raise ApiError(404, f"only {self._model.name!r} is served here", "model", "model_not_found")
        return JSONResponse(self._card())

    async def _complete(self, request: Request) -> Answer:
        self._authorise(request)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._largest_body:
                raise ApiError(413, f"the body is larger than {self._largest_body} bytes", code="request_too_large")
        chat = request.url.path.endswith("/chat/completions")
        completion = await run_in_threadpool(parse, bytes(body), self._model, chat=chat)
        return Answer(completion, self._model, self._desk, self._metrics)

    async def _explain(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the body is incomplete")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "internal error; see the server's log")
        if request.method == "POST":
            self._metrics.requests.labels("refused").inc()
        return error.response()

    def _authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        ):
            raise ApiError(401, "wrong or missing API key; send 'Authorization: Bearer KEY'", code="invalid_api_key")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._model.name, "object": "model", "created": self._started, "owned_by": "ddpctl"}
        return {**card, "max_model_len": self._model.context}

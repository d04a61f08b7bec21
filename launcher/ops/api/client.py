"""Talking to an OpenAI-style server. It uses http.client, which never sends loopback traffic to a proxy."""

import contextlib
import http.client
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from launcher.contract.errors import DdpctlError, Finding


class ApiFailure(DdpctlError):
    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        remedy = "set DDPCTL_API_KEY, or the variable in `api_key_env`, to the server's key" if status == 401 else None
        super().__init__(Finding(message, remedy or ("see `ddpctl logs`" if not status or status >= 500 else None)))
        self.status = status
        self.code = code


class ApiClient:
    def __init__(self, url: str, key: str | None = None, timeout: float = 300.0) -> None:
        """`url` is the server's root, without /v1. Behind a proxy it may have a path."""
        self._address = urlsplit(url).netloc
        self._root = urlsplit(url).path.rstrip("/")
        self._timeout = timeout
        self._headers = {"Content-Type": b"application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key.strip()}".encode()

    def get(self, path: str) -> str:
        with self._request(path) as response:
            return response.read().decode(errors="replace")

    def model(self) -> str:
        """The first model that the server lists. Small servers list none, and take any name."""
        try:
            with self._request("/v1/models") as response:
                return str(json.load(response)["data"][0]["id"])
        except ApiFailure as failure:
            if failure.status not in (404, 405, 501):
                raise
            return "default"

    def complete(self, body: dict[str, Any]) -> tuple[str, int | None]:
        """The text, and its length in tokens if the server tells. `body` has `messages` or a `prompt`."""
        with self._request(_path(body), body) as response:
            reply = json.load(response)
            choice = reply["choices"][0]
            text = choice["message"]["content"] if "messages" in body else choice["text"]
            return _text(text or ""), (reply.get("usage") or {}).get("completion_tokens")

    def stream(self, body: dict[str, Any]) -> Iterator[str]:
        with self._request(_path(body), {**body, "stream": True}) as response:
            if "text/event-stream" not in response.getheader("Content-Type", ""):
                raise ApiFailure(f"{_path(body)} does not stream: its reply is not text/event-stream", 200)
            finished = False
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise ApiFailure(f"the stream broke off: {_reason(data)[0]}")
                for choice in chunk["choices"]:
                    finished = finished or bool(choice.get("finish_reason"))
                    if piece := (choice.get("delta") or {}).get("content") or choice.get("text"):
                        yield _text(piece)
            if not finished:
                raise ApiFailure("the stream broke off before its end")

    @contextlib.contextmanager
    def _request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[http.client.HTTPResponse]:
        try:
            with contextlib.closing(http.client.HTTPConnection(self._address, timeout=self._timeout)) as connection:
                connection.request(
                    "POST" if body else "GET", self._root + path, json.dumps(body) if body else None, self._headers
                )
                with connection.getresponse() as response:
                    if response.status >= 300:
                        reason, code = _reason(response.read(2**16))
                        message = f"{path} answered {response.status}: {reason or response.reason}"
                        raise ApiFailure(message, response.status, code)
                    yield response
        except (OSError, http.client.HTTPException) as error:
            raise ApiFailure(f"{path} did not answer: {getattr(error, 'strerror', None) or error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ApiFailure(f"the reply of {path} is not in OpenAI's shape ({type(error).__name__})", 200) from None


def _path(body: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value


def _reason(body: bytes) -> tuple[str, str | None]:
    try:
        error = json.loads(body)["error"]
        is_too_long = error.get("type") == "exceed_context_size_error"  # as llama-server says it
        return str(error["message"]), "context_length_exceeded" if is_too_long else error.get("code")
    except (ValueError, LookupError, TypeError, AttributeError):
        return " ".join(body.decode(errors="replace").split())[:200], None

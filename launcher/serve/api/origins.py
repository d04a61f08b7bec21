"""Keeps pages from other origins out. Their requests reach any address that the browser can, loopback included."""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from launcher.serve.api.errors import ApiError
from launcher.serve.options import as_browsers_write


class OriginGuard:
    """CORS only hides an answer from a page. This also refuses the request, which a form can send with no preflight."""

    def __init__(self, app: ASGIApp, origins: Sequence[str], *, has_key: bool) -> None:
        self._origins = [as_browsers_write(origin) for origin in origins]
        self._has_key = has_key
        self._app = CORSMiddleware(app, self._origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._origins or self._is_own(origin, headers.get("host", "")):
            return await self._app(scope, receive, send)
        problem = f"pages from {origin[:200]} may not use this server; add that origin to `cors` under [serve]"
        await ApiError(403, problem, code="origin_not_allowed").response(scope["path"])(scope, receive, send)

    def _is_own(self, origin: str, host: str) -> bool:
        """Anyone can point a name of their own at this server's address. Then only a key tells their page from ours."""
        name = re.sub(r":\d+$", "", host).strip("[]")
        return origin.partition("://")[2] == host and (self._has_key or name == "localhost" or _is_address(name))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

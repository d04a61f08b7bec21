"""The HTTP server, on a thread beside the engine."""

import asyncio
import socket
import threading

import uvicorn

from launcher.contract.errors import Finding, Refused
from launcher.serve.api.admission import AdmissionQueue
from launcher.serve.api.app import ApiApp
from launcher.serve.api.metrics import Metrics
from launcher.serve.api.model import Model
from launcher.serve.engine import Engine
from launcher.serve.options import ServerOptions
from launcher.serve.request import Output


def bind(address: str, port: int) -> socket.socket:
    """Takes the port without listening yet, so that a clash shows before the model is loaded."""
    try:
        family, kind, protocol, _, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol or socket.IPPROTO_TCP)  # asyncio sets NODELAY only for TCP
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows, this option would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind(where)
    except OSError as error:
        problem = f"cannot listen on {address} port {port}: {error.strerror}"
        raise Refused(Finding(problem, "choose another `listen` or `port` under [serve]")) from None
    return listener


class HttpServer:
    """Runs the API on a thread of its own. Call its methods from the engine's thread."""

    def __init__(
        self, model: Model, engine: Engine, options: ServerOptions, listener: socket.socket, key: str | None
    ) -> None:
        self._admission = AdmissionQueue(engine, options.max_batch + options.max_queue)
        origins = options.cors.split(",") if options.cors else []
        api = ApiApp(model, self._admission, Metrics(engine), key, origins)
        self._loop = asyncio.new_event_loop()
        # Clients keep connections for 5 s, uvicorn's default too: they would reuse one just as it is closed.
        settings = uvicorn.Config(api.application(), log_level="warning", lifespan="off", timeout_keep_alive=75)
        self._server = uvicorn.Server(settings)
        listener.listen(settings.backlog)
        serving = self._server.serve([listener])
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(serving,), daemon=True)
        self._thread.start()

    def deliver(self, outputs: list[Output]) -> None:
        self._loop.call_soon_threadsafe(self._admission.deliver, outputs)

    def close(self, reason: str) -> None:
        """Fails the open requests, and gives their errors a moment to leave."""
        self._loop.call_soon_threadsafe(self._admission.close, reason)
        self._server.should_exit = True
        self._thread.join(timeout=3)

"""The one port that a bridged run opens on a host, and through which all of its connections go.

Other hosts come with TLS and the run's certificate. This host's ranks come by a second port, on loopback, with a token.
A host that cannot be dialled keeps a connection standing by at the relay's gate, over which it takes its requests.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any, Callable

from launcher.bridge import wire
from launcher.host.net.sockets import connect, listen, same_secret
from launcher.host.supervisor.bridge import pumps
from launcher.host.supervisor.bridge.keys import Keys

GREETING_WAIT = 10.0
RETRY_PAUSE = 0.2
STANDBY_LIFE = 30.0  # routers forget an idle connection without telling either end


class Gate:
    def __init__(
        self, host: str, gates: Mapping[str, tuple[str, int]], certificate: str, services: Mapping[str, int]
    ) -> None:
        """`gates` has the hosts that can be dialled, the relay first. `services` are ports on this host's loopback."""
        self.token = os.urandom(16).hex()
        self._host, self._gates, self._services = host, gates, services
        self._relay = next(iter(gates))
        self._client, self._server = (wire.tls_context(certificate, server=server) for server in (False, True))
        self._lock = threading.Lock()
        self._stores: dict[int, Keys] = {}  # by attempt
        self._unmatched: dict[tuple[int, int, int], socket.socket] = {}  # by attempt, sender and receiver
        self._ends: set[tuple[int, int, int, str]] = set()  # of the streams that have been asked for
        self._standing_by: dict[str, queue.Queue[socket.socket]] = {}
        local = listen("127.0.0.1", 0)
        self.local_port = int(local.getsockname()[1])
        _spawn(self._accept, local, self._greet_rank)
        if host in gates:
            _spawn(self._accept, listen("", gates[host][1]), self._greet_host)
        else:
            _spawn(self._stand_by)

    def connect(self, host: str, service: str, timeout: float) -> socket.socket:
        """Reach a service on any host of the run. The result is a plain socket, and raises as a direct dial would."""
        far = self._open({"host": host, "service": service}, timeout)
        if host == self._host:
            return far
        with listen("127.0.0.1", 0) as server:
            near = connect("127.0.0.1", server.getsockname()[1], timeout)
            while (accepted := server.accept())[1] != near.getsockname():
                accepted[0].close()
        wire.tune(accepted[0])
        _spawn(pumps.both_ways, accepted[0], far)
        return near

    def forward(self, host: str, service: str) -> int:
        """Bring another host's service to a port on this host's loopback, for a program that cannot ask a gate."""

        def carry(near: socket.socket) -> None:
            with near, contextlib.suppress(OSError):
                wire.tune(near)
                near.settimeout(None)
                pumps.both_ways(near, self._open({"host": host, "service": service}, GREETING_WAIT))

        server = listen("127.0.0.1", 0)
        _spawn(self._accept, server, carry)
        return int(server.getsockname()[1])

    def forget_before(self, attempt: int) -> None:
        with self._lock:
            self._stores = {number: keys for number, keys in self._stores.items() if number >= attempt}
            self._ends = {end for end in self._ends if end[0] >= attempt}
            for name in [name for name in self._unmatched if name[0] < attempt]:
                self._unmatched.pop(name).close()

    def _accept(self, server: socket.socket, greet: Callable[[socket.socket], None]) -> None:
        while True:
            try:
                connection = server.accept()[0]
                connection.settimeout(GREETING_WAIT)
                _spawn(greet, connection)
            except (OSError, RuntimeError):  # out of descriptors or threads, for the moment
                time.sleep(RETRY_PAUSE)

    def _greet_host(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            wire.tune(connection)
            connection = self._server.wrap_socket(connection, server_side=True)
            return self._serve(connection, wire.read(connection))
        connection.close()

    def _greet_rank(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            wire.tune(connection)
            request = wire.read(connection)
            if same_secret(request.pop("token", None), self.token):
                return self._serve(connection, request)
        connection.close()

    def _serve(self, connection: socket.socket, request: wire.Message) -> None:
        connection.settimeout(None)
        service = request["service"] if request.get("host", self._host) == self._host else None
        if service == "stream":
            self._match(connection, request)
        elif service == "store":
            wire.write(connection, {})
            with self._lock:
                keys = self._stores.setdefault(request["attempt"], Keys())
            keys.serve(connection)
        elif service == "standby":
            wire.write(connection, {})
            waiting = self._standing_by.setdefault(request["for"], queue.Queue())
            with contextlib.suppress(queue.Empty):
                waiting.get_nowait().close()  # the one that this replaces
            waiting.put(connection)
        else:
            try:
                far = self._open(request, GREETING_WAIT)
            except OSError as error:
                wire.write(connection, {"error": str(error), "refused": isinstance(error, ConnectionRefusedError)})
                raise
            with far:
                wire.write(connection, {})
                far.settimeout(None)
                pumps.both_ways(connection, far)

    def _match(self, connection: socket.socket, request: wire.Message) -> None:
        """Keep the first end of a stream until the other one comes, and then join the two."""
        name = (request["attempt"], request["sender"], request["receiver"])
        with self._lock:
            is_taken = (*name, request["end"]) in self._ends
            self._ends.add((*name, request["end"]))
        if is_taken:
            wire.write(connection, {"error": "another process has joined as this rank", "refused": True})
            raise ConnectionRefusedError
        wire.write(connection, {})
        with self._lock:
            other = self._unmatched.pop(name, None)
            if other is None:
                self._unmatched[name] = connection
                return
        pumps.frames(*((connection, other) if request["end"] == "send" else (other, connection)))

    def _open(self, request: wire.Message, timeout: float) -> socket.socket:
        host = request["host"]
        if host == self._host:
            if request["service"] not in self._services:
                raise ConnectionRefusedError(f"{host} has no service {request['service']}")
            return connect("127.0.0.1", self._services[request["service"]], timeout)
        if host in self._gates or self._host != self._relay:
            return wire.dial(self._gates.get(host) or self._gates[self._relay], request, timeout, self._client)
        try:
            connection = self._standing_by.setdefault(host, queue.Queue()).get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"{host} has not dialled {self._host}") from None
        try:
            connection.settimeout(timeout)
            wire.ask(connection, request)
        except OSError:
            connection.close()
            raise
        connection.settimeout(None)
        return connection

    def _stand_by(self) -> None:
        offer = {"service": "standby", "for": self._host}
        while True:
            try:
                connection = wire.dial(self._gates[self._relay], offer, GREETING_WAIT, self._client)
            except OSError:
                time.sleep(RETRY_PAUSE)
                continue
            try:
                connection.settimeout(STANDBY_LIFE)
                _spawn(self._serve_relayed, connection, wire.read(connection))
            except OSError:
                connection.close()

    def _serve_relayed(self, connection: socket.socket, request: wire.Message) -> None:
        with connection, contextlib.suppress(OSError):
            self._serve(connection, request)


def _spawn(target: Callable[..., object], *args: Any) -> None:
    threading.Thread(target=target, args=args, daemon=True).start()

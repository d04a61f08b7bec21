"""Connections on which hosts fetch files from each other.

Each side first proves that it knows the secret, which itself never travels. Then requests and answers are frames.
A request only ever reads.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

from launcher.contract.framing import Frame, FrameReader, FramingError, pack
from launcher.contract.status import Endpoint
from launcher.host.net.sockets import Connect, connect, listen

GREETING_WAIT = 10.0
NONCE = 16
PROOF = 32

# Yields the frames of the answer to a request. An empty one only shows that the answer is still coming.
Answer = Callable[[dict[str, Any]], Iterable[Mapping[str, object]]]


class PeerError(Exception):
    """The other host cannot be reached, or cannot give what was asked."""


class PeerServer:
    def __init__(self, address: str, secret: str, timeout: float, answer: Answer) -> None:
        self._secret, self._timeout, self._answer = secret, timeout, answer
        try:
            self._server = listen(address, 0)
        except OSError:  # an `address` that is forwarded to this host is not one of its own
            self._server = listen("", 0)
        self.port: int = self._server.getsockname()[1]
        self._server.settimeout(1)
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True

    def _accept(self) -> None:
        with self._server:
            while not self._closed:
                with contextlib.suppress(OSError):
                    connection, _ = self._server.accept()
                    threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, FramingError):
            connection.settimeout(GREETING_WAIT)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            nonce = os.urandom(NONCE)
            connection.sendall(nonce)
            theirs = _take(connection, NONCE + PROOF)
            if self._closed or not hmac.compare_digest(theirs[NONCE:], _proof(self._secret, b"client", nonce)):
                return
            connection.sendall(_proof(self._secret, b"server", theirs[:NONCE]))
            connection.settimeout(self._timeout)
            frames = FrameReader(lambda: connection.recv(2**18))
            while request := frames.next():
                for part in self._parts(request):
                    connection.sendall(pack(part))

    def _parts(self, request: Frame) -> Iterator[Mapping[str, object]]:
        try:
            yield from self._answer(request.head)
        except (PeerError, OSError, LookupError, TypeError, ValueError) as error:
            yield {"error": str(error)}
        else:
            yield {"end": True}


class Peer:
    """A connection to a `PeerServer`. It outlasts a stall of up to `timeout`."""

    def __init__(self, where: Endpoint, secret: str, timeout: float, dial: Connect | None = None) -> None:
        self._where, self._closing = where, threading.Lock()
        with self._explained():
            self._socket = connection = (dial or connect)(where.address, where.port, GREETING_WAIT)
            try:
                nonce = os.urandom(NONCE)
                connection.sendall(nonce + _proof(secret, b"client", _take(connection, NONCE)))
                if not hmac.compare_digest(_take(connection, PROOF), _proof(secret, b"server", nonce)):
                    raise ConnectionError("it does not know the secret")
                connection.settimeout(timeout)
            except OSError:
                connection.close()
                raise
        self._frames = FrameReader(lambda: connection.recv(2**20))

    def ask(self, request: Mapping[str, object]) -> Iterator[Frame]:
        with self._explained():
            self._socket.sendall(pack(request))
        while True:
            with self._explained():
                frame = self._frames.next()
                if frame is None:
                    raise ConnectionError("it closed the connection")
            if "error" in frame.head:
                raise PeerError(str(frame.head["error"]))
            if "end" in frame.head:
                return
            if frame.head:
                yield frame

    def interrupt(self) -> None:
        """Ends an `ask` in another thread. After a `close`, that would wait on whatever next gets the descriptor."""
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FramingError) as error:
            raise PeerError(f"{self._where}: {getattr(error, 'strerror', None) or error}") from None


def _proof(secret: str, side: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret.encode(), side + nonce, "sha256")


def _take(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data

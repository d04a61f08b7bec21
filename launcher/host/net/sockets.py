"""Listening, and lines of JSON over TCP."""

from __future__ import annotations

import json
import os
import socket
from typing import Any, Callable

MAX_MESSAGE = 2**16
Connect = Callable[[str, int, float], socket.socket]  # `connect`, or what takes its place in a bridged run


def listen(address: str, port: int) -> socket.socket:
    """Listens on one literal address, or with "" on all of both IP families."""
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    server = socket.socket(family)
    try:
        # This skips TIME_WAIT, but on Windows it would take a port that is in use. See also `System.hides_listener`.
        if os.name != "nt":
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if both:
            server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        server.bind((address, port))
        server.listen(1024)
    except OSError:
        server.close()
        raise
    return server


def connect(address: str, port: int, timeout: float) -> socket.socket:
    # As bytes, so that a literal address does not load the IDNA codec.
    host: Any = address.encode() if address.isascii() else address
    connection = socket.create_connection((host, port), timeout)
    if connection.getsockname() == connection.getpeername():
        connection.close()
        raise ConnectionRefusedError("nothing listens there, and TCP connected the socket to itself")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def plain_address(address: str) -> str:
    """Strips an address of its zone, and of the ::ffff: prefix that a dual-stack socket gives IPv4."""
    return address.partition("%")[0].removeprefix("::ffff:")


class JsonLines:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._rest = b""

    def send(self, message: dict[str, Any]) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """Reads once, and returns the complete messages. Raises EOFError at the end, and ValueError on nonsense."""
        data = self.socket.recv(MAX_MESSAGE)
        if not data:
            raise EOFError
        *lines, self._rest = (self._rest + data).split(b"\n")
        try:
            messages = [json.loads(line) for line in lines]
        except RecursionError:
            raise ValueError("nested too deeply") from None
        if len(self._rest) > MAX_MESSAGE or not all(isinstance(message, dict) for message in messages):
            raise ValueError("not our protocol")
        return messages

    def receive_one(self) -> dict[str, Any]:
        """Reads one message, in an exchange where the other side then waits for a reply."""
        while not (messages := self.receive()):
            pass
        return messages[0]


def same_secret(given: object, wanted: str) -> bool:
    # hmac.compare_digest would load OpenSSL, a fifth of a supervisor's memory.
    if not isinstance(given, str) or len(given) != len(wanted):
        return False
    return sum(ord(a) ^ ord(b) for a, b in zip(given, wanted)) == 0

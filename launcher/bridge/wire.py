"""Asking a gate for a service. A request and its reply are each a length and a JSON object."""

from __future__ import annotations

import json
import socket
import ssl
import struct
from typing import Any

MAX_REQUEST = 4096
Message = dict[str, Any]
# What starts each frame of a stream: the lengths of its key, text and data, and the slot that holds the data, or 0.
FRAME = struct.Struct("!HIQB")
# AES-128 takes two thirds of AES-256's time, and Python can choose the cipher only up to TLS 1.2.
_CIPHERS = "ECDHE-ECDSA-AES128-GCM-SHA256:ECDHE-RSA-AES128-GCM-SHA256"


def tls_context(certificate: str, *, server: bool) -> ssl.SSLContext:
    """Both ends show the run's certificate, and accept no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(_CIPHERS)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(certificate)
    context.load_verify_locations(certificate)
    return context


def write(connection: socket.socket, message: Message) -> None:
    data = json.dumps(message).encode()
    connection.sendall(len(data).to_bytes(4, "big") + data)


def read(connection: socket.socket, limit: int = MAX_REQUEST) -> Message:
    """Read one message, and no byte after it."""
    size = int.from_bytes(_take(connection, 4), "big")
    try:
        message = json.loads(_take(connection, size)) if size <= limit else None
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ConnectionAbortedError("the other end does not speak the bridge's protocol")
    return message


def dial(gate: tuple[str, int], request: Message, timeout: float, tls: ssl.SSLContext | None) -> socket.socket:
    """Connect to a gate, and return the connection once the gate has granted the request."""
    connection = socket.create_connection((gate[0], gate[1]), timeout)
    try:
        tune(connection)
        if tls:
            connection = tls.wrap_socket(connection)
        ask(connection, request)
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    return connection


def ask(connection: socket.socket, request: Message) -> None:
    write(connection, request)
    reply = read(connection)
    if "error" in reply:
        raise (ConnectionRefusedError if reply["refused"] else OSError)(reply["error"])


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _take(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        part = connection.recv(min(size - len(data), 2**20))
        if not part:
            raise ConnectionResetError("Connection closed by peer")
        data += part
    return data

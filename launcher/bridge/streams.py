"""The two streams between this rank and one other. Each goes one way, so no TLS connection is shared by two threads."""

from __future__ import annotations

import contextlib
import socket
import ssl
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Union

from . import slots, wire
from .layout import Layout

_ONE_WRITE = 2**16
Buffer = Union[bytes, bytearray, memoryview]


class Frame(NamedTuple):
    key: str  # says which queue or handler it is for
    text: str
    data: Buffer


class Streams:
    def __init__(self, layout: Layout, tls: ssl.SSLContext, rank: int, peer: int) -> None:
        self.heard: float | None = None  # when the last frame came
        self.closed = False  # the peer has left, and all of its frames have been read
        self._sending = threading.Lock()
        self._out = _meet(layout, tls, rank, peer, "send")
        self._in = _meet(layout, tls, peer, rank, "receive")
        self._out.settimeout(layout.peer_timeout)

    def send(self, key: str, text: str = "", data: Buffer = b"") -> None:
        name, words = key.encode(), text.encode()
        head = wire.FRAME.pack(len(name), len(words), len(data), 0) + name + words
        with self._sending:
            try:
                if len(data) <= _ONE_WRITE:
                    self._out.sendall(head + data)
                else:
                    self._cork(True)
                    self._out.sendall(head)
                    self._out.sendall(data)
                    self._cork(False)
            except OSError:
                self._out.close()  # a part of the frame may have gone out
                raise

    def frames(self) -> Iterator[Frame]:
        with contextlib.suppress(OSError), self._in, self._in.makefile("rb") as file:
            offered = wire.read(self._in)
            shared = slots.accept(**offered) if offered else None
            while len(head := file.read(wire.FRAME.size)) == wire.FRAME.size:
                key_size, text_size, data_size, slot = wire.FRAME.unpack(head)
                key, text = file.read(key_size), file.read(text_size)
                data = shared.lend(slot, data_size) if shared and slot else file.read(data_size)
                if (len(key), len(text), len(data)) != (key_size, text_size, data_size):
                    break
                self.heard = time.monotonic()
                yield Frame(key.decode(), text.decode(), data)

    def close(self) -> None:
        for connection, direction in ((self._out, socket.SHUT_WR), (self._in, socket.SHUT_RDWR)):
            with contextlib.suppress(OSError):
                # Not TLS's own method, after which another thread would write in the clear.
                socket.socket.shutdown(connection, direction)
        with self._sending:
            self._out.close()

    def _cork(self, on: bool) -> None:
        """TLS writes 16 KiB at a time. Joining those into full packets halves the sender's CPU time."""
        if sys.platform == "linux":
            self._out.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, on)


def dial_own_gate(layout: Layout, request: wire.Message) -> socket.socket:
    return wire.dial(("127.0.0.1", layout.local_port), {**request, "token": layout.token}, layout.peer_timeout, None)


def _meet(layout: Layout, tls: ssl.SSLContext, sender: int, receiver: int, end: str) -> socket.socket:
    request = {"service": "stream", "attempt": layout.attempt, "sender": sender, "receiver": receiver, "end": end}
    host = layout.meeting_host(sender, receiver)
    if host == layout.host:
        return dial_own_gate(layout, request)
    return wire.dial(layout.gates[host], request, layout.peer_timeout, tls)

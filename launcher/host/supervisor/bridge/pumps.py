"""Copying bytes between connections. Each function uses one thread, because a TLS connection cannot bear two."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl

from launcher.bridge import slots, wire

BLOCK = 2**18


def frames(source: socket.socket, sink: socket.socket) -> None:
    """Carry one stream between two ranks, until either ends it. The receiver is first told of its slots."""
    block = memoryview(bytearray(BLOCK))
    with source, sink, slots.offer() as (shared, path, name), contextlib.suppress(OSError):
        is_local = not isinstance(sink, ssl.SSLSocket)
        wire.write(sink, {"path": path, "name": name} if shared and is_local else {})
        while True:
            _fill(source, block[: wire.FRAME.size])
            key_size, text_size, data_size, _ = wire.FRAME.unpack_from(block)
            start, left = wire.FRAME.size, key_size + text_size + data_size
            if shared and start + key_size + text_size <= BLOCK and (slot := shared.take(data_size)):
                wire.FRAME.pack_into(block, 0, key_size, text_size, data_size, slot)
                _fill(source, block[start : start + key_size + text_size])
                _fill(source, shared.view(slot, data_size))
                start, left = start + key_size + text_size, 0
            while start or left:
                size = min(left, BLOCK - start)
                _fill(source, block[start : start + size])
                sink.sendall(block[: start + size])
                start, left = 0, left - size


def both_ways(first: socket.socket, second: socket.socket) -> None:
    """For protocols in which the two ends do not both send much at once. When either end closes, both are closed."""
    with first, second, selectors.DefaultSelector() as selector, contextlib.suppress(OSError):
        selector.register(first, selectors.EVENT_READ, (first, second))
        selector.register(second, selectors.EVENT_READ, (second, first))
        while True:
            for key, _ in selector.select():
                source, sink = key.data
                # A block is larger than a TLS record, so nothing stays behind where the selector cannot see it.
                if not (data := source.recv(BLOCK)):
                    return
                sink.sendall(data)


def _fill(source: socket.socket, room: memoryview) -> None:
    """TLS gives 16 KiB at a time, so this calls what an `SSLSocket` wraps, without its three layers of checks."""
    done, size, tls = 0, len(room), getattr(source, "_sslobj", None)
    while done < size:
        count = tls.read(size - done, room[done:]) if tls else source.recv_into(room[done:])
        if not count:
            raise ConnectionResetError
        done += count

"""Copying bytes between connections. Each function uses one thread, because a TLS connection cannot bear two."""

from __future__ import annotations

import contextlib
import selectors
import socket
import ssl

BLOCK = 2**18


def one_way(source: socket.socket, sink: socket.socket) -> None:
    block = memoryview(bytearray(BLOCK))
    with source, sink, selectors.DefaultSelector() as selector, contextlib.suppress(OSError):
        source.setblocking(False)
        selector.register(source, selectors.EVENT_READ)
        is_open = True
        while is_open:
            size, is_open = _fill(source, block)
            if size:
                sink.sendall(block[:size])
            if is_open and size < BLOCK:
                selector.select()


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


def _fill(source: socket.socket, block: memoryview) -> tuple[int, bool]:
    """Read what has arrived, since TLS gives only 16 KiB at a time. Returns its size, and whether more may come."""
    size = 0
    try:
        while size < len(block):
            if not (count := source.recv_into(block[size:])):
                return size, False
            size += count
    except (BlockingIOError, ssl.SSLWantReadError):
        pass
    except OSError:
        return size, False
    return size, True

"""Proving a path between two hosts: an agent's answering machine, and the dialler."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time

from launcher.contract.probes import Dial, Reach
from launcher.host.sockets import JsonLines, connect, plain_address

FIRST_BLOCK = 16384
MAX_BLOCK = 2**22


class Answerer:
    """Holds ports for a job, and meanwhile tells whoever dials them which agent this is, then echoes."""

    def __init__(self) -> None:
        self.token = os.urandom(8).hex()
        self._selector = selectors.DefaultSelector()
        self._wake, woken = socket.socketpair()
        self._selector.register(woken, selectors.EVENT_READ, woken)
        self._sockets = [self._wake, woken]
        self._closing = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def hold(self, server: socket.socket) -> None:
        server.setblocking(False)
        self._sockets.append(server)
        self._selector.register(server, selectors.EVENT_READ, server)
        self._wake.send(b".")

    def close(self) -> None:
        self._closing = True
        self._wake.send(b".")
        self._thread.join()
        self._selector.close()
        for held in self._sockets:
            held.close()

    def _accept(self) -> None:
        while not self._closing:
            for key, _ in self._selector.select():
                with contextlib.suppress(OSError):
                    if key.data is self._sockets[1]:
                        key.data.recv(64)
                    else:
                        threading.Thread(target=self._answer, args=(key.data.accept()[0],), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        # The dialler hangs up first, so TIME_WAIT falls on its port and not on the job's.
        with connection, contextlib.suppress(OSError, EOFError):
            connection.settimeout(20)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            JsonLines(connection).send({"token": self.token, "arrived": plain_address(connection.getsockname()[0])})
            while (size := int.from_bytes(_take(connection, 4), "big")) <= MAX_BLOCK:
                connection.sendall(_take(connection, size))


def reach(dial: Dial, timeout: float) -> Reach:
    result = Reach(dial, "connect")
    try:
        began = time.perf_counter()
        with connect(dial.address, dial.port, timeout) as connection:
            result = result._replace(
                outcome="answer",
                round_trip=time.perf_counter() - began,
                address=plain_address(connection.getpeername()[0]),
                source=plain_address(connection.getsockname()[0]),
            )
            answer = JsonLines(connection).receive_one()
            if answer.get("token") != dial.token:
                raise ValueError
            result = result._replace(outcome="transfer", arrived=answer["arrived"])
            return result._replace(outcome="ok", bytes_per_second=_echo(connection, dial))
    except socket.gaierror as error:
        return result._replace(outcome="resolve", error=error.strerror)
    except OSError as error:
        return result._replace(error=error.strerror or str(error), errno=error.errno)
    except (EOFError, ValueError):
        return result._replace(error="something else answered" if result.outcome == "answer" else "it hung up")


def _echo(connection: socket.socket, dial: Dial) -> float:
    """Blocks grow while there is time, so that slow and fast links both give a fair rate."""
    deadline = time.perf_counter() + dial.seconds
    block, sent, rate = min(FIRST_BLOCK, dial.size), 0, 0.0
    while sent < dial.size and (not sent or time.perf_counter() < deadline):
        began = time.perf_counter()
        connection.sendall(block.to_bytes(4, "big") + bytes(block))
        _take(connection, block)
        # The first blocks may pass in a shaper's burst, so only the largest ones count.
        rate = max(rate if block == MAX_BLOCK else 0.0, 2 * block / max(time.perf_counter() - began, 1e-6))
        sent += block
        block = min(block * 4, MAX_BLOCK)
    return rate


def _take(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    view = memoryview(data)
    while view:
        count = connection.recv_into(view)
        if not count:
            raise EOFError
        view = view[count:]
    return data

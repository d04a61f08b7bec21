"""Proving a path between two hosts: an agent's answering machine, and the dialler."""

from __future__ import annotations

import contextlib
import os
import queue
import selectors
import socket
import threading
import time
from collections.abc import Sequence

from launcher.contract.probes import Dial, Reach
from launcher.host.net.sockets import JsonLines, connect, plain_address

FIRST_BLOCK = 16384
MAX_BLOCK = 2**22
TIMEOUT = 4.0  # enough for the SYNs sent after 0, 1 and 3 s
BUSY_WAIT = 2.0
PINGS = 3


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


def reach_all(dials: Sequence[Dial], *, hasty: bool = False) -> list[Reach]:
    """Dials all at once. If `hasty`, stop waiting soon after every port has been reached by some address.

    A dial that has connected gets longer, since it probably waits for a busy host and not at a dead address.
    """
    results = {dial: Reach(dial, "pending") for dial in dials}
    finished: queue.SimpleQueue[Reach] = queue.SimpleQueue()
    connected: set[Dial] = set()
    for dial in results:
        threading.Thread(target=lambda dial=dial: finished.put(_reach(dial, connected)), daemon=True).start()
    began, deadline = time.monotonic(), None
    unreached = {(dial.host, dial.port) for dial in dials}
    waiting = set(results)
    while waiting:
        try:
            result = finished.get(timeout=deadline and max(0.01, deadline - time.monotonic()))
        except queue.Empty:
            if deadline and time.monotonic() < deadline + BUSY_WAIT and any(dial in connected for dial in waiting):
                continue
            break
        waiting.remove(result.dial)
        results[result.dial] = result
        if result.ok:
            unreached.discard((result.dial.host, result.dial.port))
        if hasty and not unreached and deadline is None:
            deadline = time.monotonic() + 0.15 + 2 * (time.monotonic() - began)
    return [results[dial]._replace(source=results[dial].source or _source_for(dial.address)) for dial in dials]


def _source_for(address: str) -> str | None:
    """Finds the local address of the route to a literal `address`. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(
            address.encode(), 9, 0, socket.SOCK_DGRAM, 0, socket.AI_NUMERICHOST
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return plain_address(probe.getsockname()[0])
    except OSError:
        return None


def _reach(dial: Dial, connected: set[Dial]) -> Reach:
    result = Reach(dial, "connect")
    try:
        began = time.perf_counter()
        with connect(dial.address, dial.port, TIMEOUT) as connection:
            connected.add(dial)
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
            if dial.size > FIRST_BLOCK:
                result = result._replace(round_trip=min(_exchange(connection, 1) for _ in range(PINGS)))
            return result._replace(outcome="ok", bytes_per_second=_echo(connection, dial))
    except socket.gaierror as error:
        return result._replace(outcome="resolve", error=error.strerror)
    except OSError as error:
        return result._replace(error=error.strerror or str(error), errno=error.errno)
    except (EOFError, ValueError, KeyError):
        return result._replace(error="something else answered" if result.outcome == "answer" else "it hung up")


def _echo(connection: socket.socket, dial: Dial) -> float:
    """Measures bytes per second. Blocks grow while there is time, which suits both slow and fast links."""
    deadline = time.perf_counter() + dial.seconds
    block, sent, rate = min(FIRST_BLOCK, dial.size), 0, 0.0
    while sent < dial.size and (not sent or time.perf_counter() < deadline):
        # The first blocks may pass in a shaper's burst, so only the largest ones count.
        rate = max(rate if block == MAX_BLOCK else 0.0, 2 * block / _exchange(connection, block))
        sent += block
        block = min(block * 4, MAX_BLOCK)
    return rate


def _exchange(connection: socket.socket, size: int) -> float:
    """Measures the seconds that it takes to send this many bytes and get them back."""
    began = time.perf_counter()
    connection.sendall(size.to_bytes(4, "big") + bytes(size))
    _take(connection, size)
    return max(time.perf_counter() - began, 1e-6)


def _take(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    view = memoryview(data)
    while view:
        count = connection.recv_into(view)
        if not count:
            raise EOFError
        view = view[count:]
    return data

"""The host's end of a tunnel to a local port. It rides on the agent, so it works where sshd forbids forwarding."""

import contextlib
import queue
import socket
import threading
from typing import Callable, NamedTuple

from launcher.host.agent.session import Session


class Packet(NamedTuple):
    connection: int
    data: bytes  # empty once the connection is over


class Pump:
    """One connection, at either end of the tunnel. Empty data means that it is over.

    It has threads of its own, so that a slow peer holds up no other connection.
    """

    def __init__(self, connect: Callable[[], socket.socket], forward: Callable[[bytes], None]) -> None:
        self._connect = connect
        self._forward = forward
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def feed(self, data: bytes) -> None:
        self._incoming.put(data)

    def _run(self) -> None:
        try:
            with contextlib.suppress(OSError), self._connect() as connection:
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._write, args=(connection,), daemon=True).start()
                while data := connection.recv(2**16):
                    self._forward(data)
        finally:
            self.feed(b"")
            self._forward(b"")

    def _write(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := self._incoming.get():
                connection.sendall(data)
            connection.shutdown(socket.SHUT_RDWR)


def packets(session: Session, emit: Callable[[Packet], None]) -> None:
    """Opens the tunnel. What its connections receive is emitted from now until the agent ends."""
    _outlets(session)[:] = [emit]


def connect(session: Session, number: int, address: str, port: int) -> None:
    (emit,) = _outlets(session)

    def forward(data: bytes) -> None:
        if not data:
            del _pumps(session)[number]
        emit(Packet(number, data))

    pump = _pumps(session)[number] = Pump(lambda: socket.create_connection((address, port), 10), forward)
    pump.start()


def write(session: Session, packet: Packet) -> None:
    pump = _pumps(session).get(packet.connection)
    if pump:
        pump.feed(packet.data)


def _outlets(session: Session) -> list[Callable[[Packet], None]]:
    return session.keep("tunnel outlet", list)


def _pumps(session: Session) -> dict[int, Pump]:
    return session.keep("tunnel", dict)

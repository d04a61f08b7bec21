"""The hub's sockets: it listens for supervisors, feeds the decider, and sends its orders."""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from typing import Any

from launcher.contract.orders import BEAT, Order, Report
from launcher.contract.plan import RunPlan
from launcher.contract.records import from_data, to_data
from launcher.host.net.sockets import JsonLines, listen, same_secret
from launcher.host.supervisor.hub.decider import Decider
from launcher.host.supervisor.recorder import Clock

TICK = 0.2
VERDICT_WAIT = 2.0
GREETING_WAIT = 10.0


class _Peer:
    def __init__(self, connection: socket.socket, now: float) -> None:
        self.lines = JsonLines(connection)
        self.host: str | None = None
        self.sent: Order | None = None
        self.sent_at = now


class Hub:
    def __init__(self, plan: RunPlan) -> None:
        self._token = plan.token
        self._clock = Clock()
        self._decider = Decider(plan, self._clock.now())
        try:
            self._server = listen(plan.hub.address, plan.hub.port)
        except OSError:  # an `address` that is forwarded to this host is not one of its own
            self._server = listen("", plan.hub.port)
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._peers: set[_Peer] = set()
        self._latest: dict[str, tuple[int, int]] = {}  # by host: its supervisor's id, and that one's count of dials
        self._replaced: set[int] = set()  # the ids of supervisors whose place another has taken
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Give the other hosts a moment to hear the verdict."""
        self._thread.join(VERDICT_WAIT)

    def _serve(self) -> None:
        try:
            while self._decider.verdict is None or any(peer.host for peer in self._peers):
                ready = self._selector.select(TICK)
                for key, _ in ready:
                    if key.data is None:
                        self._accept()
                    elif key.data in self._peers:
                        self._read(key.data)
                self._decider.advance(self._clock.now())
                for peer in list(self._peers):
                    self._write(peer)
                if ready:
                    # Each round looks at every host, so let a large cluster's reports pile up a little.
                    time.sleep(min(0.1, len(self._peers) * 0.0003))
        finally:
            self._server.close()
            for peer in list(self._peers):
                self._drop(peer)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._server.accept()
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = _Peer(connection, self._clock.now())
                self._peers.add(peer)
                self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: _Peer) -> None:
        try:
            for message in peer.lines.receive():
                if peer.host is None:
                    self._greet(peer, message)
                else:
                    self._decider.hear(peer.host, from_data(Report, message), self._clock.now())
        except BlockingIOError:
            pass
        except (EOFError, ConnectionError):
            self._drop(peer, died=True)
        except (OSError, ValueError, TypeError, KeyError):
            self._drop(peer)

    def _greet(self, peer: _Peer, hello: dict[str, Any]) -> None:
        if not same_secret(hello.get("token"), self._token):
            raise ValueError("wrong token")
        host, dial = str(hello["host"]), (int(hello["supervisor"]), int(hello["dial"]))
        known = self._latest.get(host)
        if known and known[0] == dial[0]:
            if dial < known:
                raise ValueError("a dial that was overtaken")
        elif dial[0] in self._replaced or not self._decider.admit(host, self._clock.now()):
            raise ValueError("not expected")
        elif known:
            self._replaced.add(known[0])
        peer.host, self._latest[host] = host, dial
        for older in [other for other in self._peers if other.host == host and other is not peer]:
            self._drop(older)

    def _write(self, peer: _Peer) -> None:
        now = self._clock.now()
        if peer.host is None:
            if now - peer.sent_at > GREETING_WAIT:
                self._drop(peer)
            return
        order = self._decider.order(peer.host)
        if order != peer.sent or now - peer.sent_at >= BEAT:
            peer.sent, peer.sent_at = order, now
            try:
                peer.lines.send({"clock": now, **to_data(order)})
            except ConnectionError:
                self._read(peer)  # its last report may still be unread
            except OSError:
                self._drop(peer)

    def _drop(self, peer: _Peer, died: bool = False) -> None:
        if peer in self._peers:
            self._peers.remove(peer)
            self._selector.unregister(peer.lines.socket)
            peer.lines.socket.close()
            if died and peer.host:
                self._decider.closed(peer.host, self._clock.now())

"""The connections between the hosts of a queued run and its placer, which is on the first of them.

A message is sent when it changes, and otherwise only a few times in `peer_timeout`, so that waiting costs little.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from typing import Any

from launcher.contract import wording
from launcher.contract.history import VANISHED, Verdict
from launcher.contract.plan import RunPlan
from launcher.contract.records import from_data, to_data
from launcher.host.net.sockets import JsonLines, connect, listen, same_secret
from launcher.host.supervisor.queue.messages import Call, Offer
from launcher.host.supervisor.queue.placer import Placer

BUSY_TICK = 0.1
GREETING_WAIT = 10.0
MAX_STRANGERS = 64  # connections that have not yet shown the token
FAREWELL_WAIT = 3.0
DIAL_TIMEOUT = 1.1
_BROKEN = (OSError, EOFError, ValueError, TypeError, KeyError)


def _beat(plan: RunPlan) -> float:
    return plan.policy.peer_timeout / 4


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        self.lines = JsonLines(connection)
        self.host: str | None = None
        self.sent: Call | None = None
        self.sent_at = time.monotonic()


class PlacerServer:
    def __init__(self, plan: RunPlan) -> None:
        assert plan.queue
        self._plan = plan
        self.placer = Placer(plan.queue, plan.policy.peer_timeout, time.monotonic())
        try:
            self._server = listen(*plan.hub)
        except OSError:  # an `address` that is forwarded to this host is not one of its own
            self._server = listen("", plan.hub.port)
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._peers: list[_Peer] = []
        self._own = Call()

    def exchange(self, offer: Offer, wait: float) -> Call:
        """Gives the placer this host's offer. Returns its call, after at most `wait` seconds if that is unchanged."""
        self._decide(offer)
        if self.placer.call(self._plan.hub_host) == self._own:
            self._listen(min(wait, BUSY_TICK) if self.placer.busy else wait)
            self._decide(offer)
        self._own = self.placer.call(self._plan.hub_host)
        return self._own

    def close(self) -> None:
        """Gives the other hosts a moment to hear the last call."""
        deadline = time.monotonic() + FAREWELL_WAIT
        is_over = self.placer.verdict or self.placer.placed
        while is_over and any(peer.host for peer in self._peers) and time.monotonic() < deadline:
            self._listen(BUSY_TICK)
            self._tell()
        for peer in list(self._peers):
            self._drop(peer)
        self._selector.close()
        self._server.close()

    def _decide(self, offer: Offer) -> None:
        self.placer.hear(self._plan.hub_host, offer, time.monotonic())
        self.placer.advance(time.monotonic())
        self._tell()

    def _listen(self, wait: float) -> None:
        for key, _ in self._selector.select(wait):
            if key.data is None:
                self._accept()
            elif key.data in self._peers:
                self._read(key.data)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._server.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._peers.append(_Peer(connection))
            self._selector.register(connection, selectors.EVENT_READ, self._peers[-1])
        strangers = [peer for peer in self._peers if peer.host is None]
        if len(strangers) > MAX_STRANGERS + len(self._plan.procs):
            self._drop(strangers[0])

    def _read(self, peer: _Peer) -> None:
        try:
            for message in peer.lines.receive():
                if peer.host is None:
                    self._greet(peer, message)
                else:
                    self.placer.hear(peer.host, from_data(Offer, message), time.monotonic())
        except BlockingIOError:
            pass
        except _BROKEN:
            self._drop(peer)

    def _greet(self, peer: _Peer, hello: dict[str, Any]) -> None:
        if not same_secret(hello.get("token"), self._plan.token):
            raise ValueError("wrong token")
        for older in [other for other in self._peers if other.host == hello["host"]]:
            self._drop(older)
        peer.host = str(hello["host"])

    def _tell(self) -> None:
        now = time.monotonic()
        for peer in list(self._peers):
            if peer.host is None:
                if now - peer.sent_at > GREETING_WAIT:
                    self._drop(peer)
            elif (call := self.placer.call(peer.host)) != peer.sent or now - peer.sent_at >= _beat(self._plan):
                peer.sent, peer.sent_at = call, now
                try:
                    peer.lines.send({"call": to_data(call)})
                except OSError:
                    self._drop(peer)

    def _drop(self, peer: _Peer) -> None:
        self._peers.remove(peer)
        self._selector.unregister(peer.lines.socket)
        peer.lines.socket.close()
        if peer.host:
            self.placer.hung_up(peer.host, time.monotonic())


class PlacerClient:
    def __init__(self, plan: RunPlan, host: str) -> None:
        self._plan, self._host = plan, host
        self._selector = selectors.DefaultSelector()
        self._lines: JsonLines | None = None
        self._call: Call | None = None
        self._sent: Offer | None = None
        self._heard = self._sent_at = self._dialled_at = time.monotonic()

    def exchange(self, offer: Offer, wait: float) -> Call:
        """Does what `PlacerServer.exchange` does. If the placer is lost, the call's verdict says so."""
        try:
            self._converse(offer, wait)
        except _BROKEN as error:
            was_refused = isinstance(error, ConnectionRefusedError) and self._call is not None
            self.close()
            if was_refused:
                return self._lost(VANISHED)
            time.sleep(min(wait, 0.02 + (time.monotonic() - self._heard) / 10))
        timeout = self._plan.policy.peer_timeout
        if time.monotonic() - self._heard > timeout:
            return self._lost(f"{self._host} could not reach it for more than {wording.duration(timeout)}")
        return self._call or Call()

    def close(self) -> None:
        if self._lines:
            self._selector.unregister(self._lines.socket)
            self._lines.socket.close()
            self._lines = self._sent = None

    def _converse(self, offer: Offer, wait: float) -> None:
        now, beat = time.monotonic(), _beat(self._plan)
        if now - max(self._heard, self._dialled_at) > 2 * beat:  # after a cut, TCP retries ever more slowly
            self.close()
        if self._lines is None:
            self._lines, self._dialled_at = JsonLines(connect(*self._plan.hub, DIAL_TIMEOUT)), now
            self._selector.register(self._lines.socket, selectors.EVENT_READ)
            self._lines.send({"token": self._plan.token, "host": self._host})
        # A last call may be unread on a connection that the placer has closed, and a send would lose it.
        if not self._selector.select(0) and (offer != self._sent or now - self._sent_at >= beat):
            self._sent, self._sent_at = offer, now
            self._lines.send(to_data(offer))
        if self._selector.select(wait):
            # Until the placer's host has launched, an agent holds the port and answers with something else.
            for message in self._lines.receive():
                self._call, self._heard = from_data(Call, message["call"]), time.monotonic()

    def _lost(self, detail: str) -> Call:
        return Call(closed=True, verdict=Verdict("failed", "lost", self._plan.hub_host, detail))

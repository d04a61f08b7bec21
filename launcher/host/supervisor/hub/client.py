"""A supervisor's connection to the hub, redialled whenever it goes quiet."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time
from typing import Callable

from launcher.contract.history import Dialled
from launcher.contract.orders import BEAT, Order, Report
from launcher.contract.plan import Plan
from launcher.contract.records import from_data, to_data
from launcher.host.net.sockets import Connect, JsonLines, connect
from launcher.host.supervisor.recorder import Clock

# After a cut TCP retries ever more slowly, so a fresh connection notices the healed link far sooner.
REDIAL_AFTER = 2.5
DIAL_TIMEOUT = 1.1
FIRST_PAUSE, LONGEST_PAUSE = 0.005, 2.0  # between dials


class HubClient:
    def __init__(
        self,
        plan: Plan,
        clock: Clock,
        wake: Callable[[], None],
        dial: Connect | None = None,
    ) -> None:
        self._connect = dial or connect
        self.order: Order | None = None
        self.hub_gone = False  # its port now refuses us
        self.dialled = Dialled(0.0, "resolve", error="the name server has not answered")
        self._plan, self._clock, self._wake = plan, clock, wake
        self._heard = self._dialled_at = time.monotonic()
        self._hello = {
            "token": plan.run.token,
            "host": plan.host.name,
            "supervisor": int.from_bytes(os.urandom(6), "big"),
        }
        self._dials = 0
        self._report, self._sent_at = Report(), 0.0
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        # The hub takes a closed connection for our death, so an old one stays open until it has greeted a newer one.
        self._open: list[JsonLines] = []
        self._closing = False
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    def tell(self, report: Report) -> None:
        with self._lock:
            changed = report._replace(quiet=None) != self._report._replace(quiet=None)
            self._report = report
            if self._open and (changed or time.monotonic() - self._sent_at >= BEAT):
                self._sent_at = time.monotonic()
                with contextlib.suppress(OSError):
                    self._open[-1].send(to_data(report))

    def close(self) -> None:
        with self._lock:
            self._closing = True
            for lines in self._open:
                with contextlib.suppress(OSError):
                    lines.socket.shutdown(1)

    def _run(self) -> None:
        pause = FIRST_PAUSE
        while not self._closing:
            if not self._open or min(self.silence, time.monotonic() - self._dialled_at) > REDIAL_AFTER:
                self._dial()
            if self._open:
                for key, _ in self._selector.select(0.1 if self.silence > REDIAL_AFTER else BEAT):
                    self._read(key.data)
            if not self._open:
                time.sleep(pause)
                pause = min(pause * 1.5, 0.25 + self.silence / 60, LONGEST_PAUSE)

    def _dial(self) -> None:
        name, port = self._plan.run.hub
        try:
            lines = JsonLines(self._connect(name, port, DIAL_TIMEOUT))
            self.dialled = Dialled(0.0, "ok", lines.socket.getpeername()[0])
        except OSError as error:
            address = None if isinstance(error, socket.gaierror) else _resolve(name)
            self.dialled = Dialled(0.0, "connect" if address else "resolve", address, error.strerror or str(error))
            # While an old connection stands, a refusal may be a firewall's.
            if isinstance(error, ConnectionRefusedError) and self.order is not None and not self._open:
                self.hub_gone = True
                self._wake()
            return
        self._dials += 1
        self._dialled_at = time.monotonic()
        with self._lock, contextlib.suppress(OSError):
            self._open.append(lines)
            self._selector.register(lines.socket, selectors.EVENT_READ, lines)
            lines.send({**self._hello, "dial": self._dials})
            lines.send(to_data(self._report))

    def _read(self, lines: JsonLines) -> None:
        if lines not in self._open:
            return
        try:
            messages = lines.receive()
            # Until the hub's host has launched, an agent holds the port and answers, but without a clock.
            times = [float(message["clock"]) for message in messages]
            orders = [from_data(Order, message) for message in messages]
        except (OSError, EOFError, ValueError, TypeError, KeyError):
            self._forget(lines)
            return
        if orders:
            self._clock.follow(times[-1])
            self.hub_gone = False
            changed, self.order, self._heard = orders[-1] != self.order, orders[-1], time.monotonic()
            for older in self._open[: self._open.index(lines)]:
                self._forget(older)
            if changed:
                self._wake()

    def _forget(self, lines: JsonLines) -> None:
        with self._lock:
            self._open.remove(lines)
            self._selector.unregister(lines.socket)
            lines.socket.close()


def _resolve(name: str) -> str | None:
    try:
        # As bytes, so that the IDNA codec is not loaded.
        return str(socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        return None

"""A supervisor's line to the hub, redialled whenever it goes quiet."""

from __future__ import annotations

import contextlib
import os
import selectors
import threading
import time
from typing import Callable

from launcher.contract.orders import BEAT, Order, Report
from launcher.contract.plan import Plan
from launcher.contract.records import from_data, to_data
from launcher.host.recorder import Clock
from launcher.host.sockets import JsonLines, connect

# After a cut TCP retries ever more slowly, so a fresh connection notices the healed link far sooner.
REDIAL_AFTER = 2.5
DIAL_TIMEOUT = 1.1


class Link:
    def __init__(self, plan: Plan, clock: Clock, wake: Callable[[], None]) -> None:
        self.order: Order | None = None
        self.hub_gone = False  # its port now refuses us
        self._plan, self._clock, self._wake = plan, clock, wake
        self._heard = self._dialled = time.monotonic()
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
        pause = 0.005
        while not self._closing and not self.hub_gone:
            if not self._open or min(self.silence, time.monotonic() - self._dialled) > REDIAL_AFTER:
                self._dial()
            if self._open:
                for key, _ in self._selector.select(0.1 if self.silence > REDIAL_AFTER else BEAT):
                    self._read(key.data)
            if not self._open:
                time.sleep(pause)
                pause = min(pause * 1.5, 0.25)

    def _dial(self) -> None:
        try:
            lines = JsonLines(connect(*self._plan.run.hub, DIAL_TIMEOUT))
        except ConnectionRefusedError:
            # While an old connection stands, a refusal may be a firewall's.
            self.hub_gone = self.order is not None and not self._open
            self._wake()
            return
        except OSError:
            return
        self._dials += 1
        self._dialled = time.monotonic()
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
            # Only the hub tells the time. Until its host has launched, an agent holds the port and answers too.
            times = [float(message["clock"]) for message in messages]
            orders = [from_data(Order, message) for message in messages]
        except (OSError, EOFError, ValueError, TypeError, KeyError):
            self._forget(lines)
            return
        if orders:
            self._clock.follow(times[-1])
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

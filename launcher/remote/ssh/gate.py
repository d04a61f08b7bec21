"""Keeps the handshakes that land on one sshd, such as a jump host's, under its MaxStartups."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from launcher.remote.ssh.failures import Dropped, Silent, cancelled

WIDTH = 8  # sshd starts dropping at 10 by default
TIMEOUT = 4.0  # seconds of being dropped, with no one else getting through either
MAX_TRIES = 20

T = TypeVar("T")


class Gate:
    def __init__(self, closed: threading.Event) -> None:
        self._closed = closed
        self._changed = threading.Condition()
        self._width = WIDTH
        self._inside = 0
        self._last_success: float | None = None
        self._seems_dead = False

    def through(self, handshake: Callable[[], T]) -> T:
        first_drop = None
        tries = 0
        while True:
            try:
                with self._turn():
                    return handshake()
            except Dropped:
                tries += 1
                first_drop = first_drop or time.monotonic()
                if tries == MAX_TRIES or time.monotonic() > max(first_drop, self._last_success or 0) + TIMEOUT:
                    raise
            self._closed.wait(random.uniform(0.5, 1) * min(1.0, 0.1 * 2**tries))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._inside < self._width or self._seems_dead)
            self._inside += 1
        try:
            if self._closed.is_set():
                raise cancelled()
            yield
            self._last_success, self._seems_dead = time.monotonic(), False
        except Dropped:
            self._width = max(1, self._width - 1)
            raise
        except Silent:
            # Hosts behind a dead jump host should time out together, and not eight at a time.
            self._seems_dead = self._last_success is None
            raise
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

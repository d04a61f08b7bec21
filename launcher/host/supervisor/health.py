"""Watching a job's own HTTP server."""

from __future__ import annotations

import threading
import time
from typing import Callable

from launcher.host.net.sockets import connect


class HealthWatch:
    def __init__(self, url: str, wake: Callable[[], None]) -> None:
        self.healthy = False
        self._authority, _, path = url.removeprefix("http://").partition("/")
        self._path = f"/{path}"
        self._wake = wake
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            was, self.healthy = self.healthy, self._ask()
            if was != self.healthy:
                self._wake()
            time.sleep(5 if self.healthy else 0.25)

    def _ask(self) -> bool:
        # By hand, because http.client brings in ssl and email, which a supervisor has no room for.
        address, _, port = self._authority.rpartition(":")
        request = f"GET {self._path} HTTP/1.1\r\nHost: {self._authority}\r\nConnection: close\r\n\r\n"
        try:
            with connect(address.strip("[]"), int(port), 10) as connection, connection.makefile("rb") as reply:
                connection.sendall(request.encode())
                status = reply.readline(200).split()
                reply.read(2**16)
        except OSError:
            return False
        return len(status) > 1 and status[1].startswith(b"2")

"""A port on the controller that leads to a job's API."""

import contextlib
import functools
import itertools
import os
import socket
import threading
from collections.abc import Iterator

from launcher.config.model import Config, Host
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.events import Listener
from launcher.host.calls.tunnel import Pump
from launcher.plan.launch import api_address
from launcher.remote.agent import Agent
from launcher.remote.fleet import Fleet


@contextlib.contextmanager
def forward(config: Config, fleet: Fleet, host: Host, port: int, listener: Listener) -> Iterator[str]:
    """Gives the URL of the root of the API on `host`. Meanwhile, that host's agent must be left to the tunnel."""
    target = api_address(config)
    if host.local and port in (0, target.port):
        yield f"http://{target}"
        return
    try:
        entrance = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise Refused(Finding(f"cannot listen on port {port} here: {reason}", "choose another with --port")) from None
    with entrance, contextlib.closing(_Tunnel(entrance, fleet, host, target, listener)):
        yield f"http://127.0.0.1:{entrance.getsockname()[1]}"


class _Link:
    """The connections that go through one agent."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._pumps: dict[int, Pump] = {}
        self._numbers = itertools.count()
        threading.Thread(target=self._read, daemon=True).start()

    def add(self, connection: socket.socket, target: tuple[str, int]) -> None:
        number = next(self._numbers)
        pump = self._pumps[number] = Pump(lambda: connection, functools.partial(self._send, number))
        self.agent.send("tunnel.connect", number=number, address=target[0], port=target[1])
        pump.start()

    def _send(self, number: int, data: bytes) -> None:
        if not data:
            del self._pumps[number]
        with contextlib.suppress(DdpctlError):  # the reader meets the same loss, and ends all connections
            self.agent.send("tunnel.write", blob=data, number=number)

    def _deliver(self, number: int, data: bytes) -> None:
        if pump := self._pumps.get(number):
            pump.feed(data)

    def _read(self) -> None:
        with contextlib.suppress(DdpctlError):
            while True:
                self.agent.receive(self._deliver)
        self.agent.close()
        for number in list(self._pumps):
            self._deliver(number, b"")


class _Tunnel:
    """After a lost SSH connection, the next client makes a new one."""

    def __init__(
        self, entrance: socket.socket, fleet: Fleet, host: Host, target: tuple[str, int], listener: Listener
    ) -> None:
        self._entrance = entrance
        self._agent = functools.partial(fleet.agent, host)
        self._target = target
        self._listener = listener
        self._link = _Link(self._agent())
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)
        self._link.agent.close()

    def _accept(self) -> None:
        self._entrance.settimeout(0.1)  # closing a socket does not wake its accept() on every system
        while not self._closed.is_set():
            try:
                connection, _ = self._entrance.accept()
            except OSError:
                continue
            try:
                if self._link.agent.closed:
                    self._link = _Link(self._agent())
                self._link.add(connection, self._target)
            except DdpctlError as error:
                connection.close()
                self._listener(error.findings[0]._replace(severity="warning"))

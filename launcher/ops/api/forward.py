"""A port on the controller that leads to a port of a host, such as a job's API."""

import contextlib
import functools
import itertools
import os
import socket
import threading
from collections.abc import Iterator

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused
from launcher.contract.events import Listener
from launcher.contract.results import Forwarded
from launcher.contract.status import Endpoint
from launcher.host.agent.calls import tunnel
from launcher.host.agent.calls.tunnel import Packet, Pump
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.status import look
from launcher.plan import roles
from launcher.remote.agent import Agent
from launcher.remote.fleet import Fleet


@contextlib.contextmanager
def forward_port(context: Context, remote: str, port: int | None) -> Iterator[Forwarded]:
    """Bring `[HOST:]PORT`, as that host's loopback has it, to this machine. No job needs to run."""
    name, _, number = remote.rpartition(":")
    hosts = {host.name: host for host in context.config.hosts}
    if not (number.isdecimal() and len(number) < 6 and 0 < int(number) < 65536):
        raise ConfigError(Finding(f"{remote!r} names no port", "write PORT or HOST:PORT, as in gpu2:6006"))
    if port is not None and not 0 <= port <= 65535:
        raise ConfigError(Finding(f"there is no port {port}", "choose one from 0 to 65535"))
    if name and name not in hosts:
        raise ConfigError(Finding(f"there is no host {name}", f"choose from {wording.some(list(hosts), 10)}"))
    host, target = hosts[name or _first_host(context)], Endpoint("localhost", int(number))
    if not name:
        context.note(f"forwarding port {target.port} of {host.name}")
    with forward(context.fleet, host, target, target.port if port is None else port, context.listener) as url:
        yield Forwarded(url, f"{url}/v1")


def _first_host(context: Context) -> str:
    """Name the host of the live run's rank 0, which the queue may have put anywhere; or else the file's first."""
    live = [(name, view) for name, view in split(look(context)).answers.items() if view.alive]
    holders = [name for name, view in live if 0 in view.plan.ranks().get(view.host or name, ())]
    return holders[0] if holders else roles.workers(context.config)[0].name


@contextlib.contextmanager
def forward(fleet: Fleet, host: Host, target: Endpoint, port: int, listener: Listener) -> Iterator[str]:
    """Open a tunnel to `target` on `host`, and give its root URL. Nothing else may use that host's agent meanwhile."""
    if host.local and port in (0, target.port):
        yield f"http://{target}"
        return
    try:
        server = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise Refused(Finding(f"cannot listen on port {port} here: {reason}", "choose another with --port")) from None
    with server, contextlib.closing(_Tunnel(server, fleet, host, target, listener)):
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


class _Link:
    """The connections that go through one agent."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self._pumps: dict[int, Pump] = {}
        self._numbers = itertools.count()
        threading.Thread(target=self._read, args=(agent.subscribe(tunnel.packets),), daemon=True).start()

    def add(self, connection: socket.socket, target: tuple[str, int]) -> None:
        number = next(self._numbers)
        pump = self._pumps[number] = Pump(lambda: connection, functools.partial(self._send, number))
        self.agent.send(tunnel.connect, number, *target)
        pump.start()

    def _send(self, number: int, data: bytes) -> None:
        if not data:
            del self._pumps[number]
        with contextlib.suppress(DdpctlError):  # the reader meets the same loss, and ends all connections
            self.agent.send(tunnel.write, Packet(number, data))

    def _deliver(self, number: int, data: bytes) -> None:
        if pump := self._pumps.get(number):
            pump.feed(data)

    def _read(self, packets: Iterator[Packet]) -> None:
        with contextlib.suppress(DdpctlError):
            for packet in packets:
                self._deliver(packet.connection, packet.data)
        self.agent.close()
        for number in list(self._pumps):
            self._deliver(number, b"")


class _Tunnel:
    """Carries local clients to the API. After the connection to the host is lost, the next client makes a new one."""

    def __init__(
        self, server: socket.socket, fleet: Fleet, host: Host, target: tuple[str, int], listener: Listener
    ) -> None:
        self._server = server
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
        self._server.settimeout(0.1)  # closing a socket does not wake its accept() on every system
        while not self._closed.is_set():
            try:
                connection, _ = self._server.accept()
            except OSError:
                continue
            try:
                if self._link.agent.closed:
                    self._link = _Link(self._agent())
                self._link.add(connection, self._target)
            except DdpctlError as error:
                connection.close()
                self._listener(error.findings[0]._replace(severity="warning"))

"""The stages' connections, over ZeroMQ: each stage sends to the next, and the last one to the first.

Every stage listens on one port. The first stage's is the master port, where the others report their own addresses.
The list of all addresses then travels once around the pipeline.
"""

import contextlib
import hashlib
import ipaddress
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from launcher.contract.errors import Finding, Refused
from launcher.contract.status import Endpoint
from launcher.serve.options import LINK_ADDRESS, LINK_KEY, LINK_PORT
from launcher.serve.step import Step

log = logging.getLogger(__name__)


class StageLost(Exception):
    """A neighbour died or fell silent."""


class Link:
    def __init__(self, environment: Mapping[str, str], timeout: float) -> None:
        """Takes this stage's port, so that a clash shows before the model is loaded."""
        self._rank, self._stages = int(environment["RANK"]), int(environment["WORLD_SIZE"])
        self._timeout = timeout
        self._master = _master(environment)
        self._secret = _secret_key(environment)
        self._context: Any = zmq.Context()
        self._sending = threading.Lock()
        self._incoming: Any = self._context.socket(zmq.PULL)
        # A CURVE client must know the server's public key, which is never sent. So only the run's stages can connect.
        self._incoming.curve_server, self._incoming.curve_secretkey = True, self._secret
        self._own = self._bind(environment)

    def join(self) -> None:
        """Waits until all stages have loaded their layers and called this, and connects to the next one."""
        if self._rank == 0:
            reported = dict(json.loads(self._incoming.recv()) for _ in range(self._stages - 1))
            addresses = [self._master, *(reported[rank] for rank in range(1, self._stages))]
        else:
            first = self._dial(0, self._master, None)
            first[0].send(json.dumps([self._rank, self._own]).encode())
            while not self._incoming.poll(500):
                if first[1].poll(0):
                    raise _closed(0)
            addresses = json.loads(self._incoming.recv())
        self._next = (self._rank + 1) % self._stages
        if self._next == 0:
            self._outgoing, self._monitor = first
        else:
            self._outgoing, self._monitor = self._dial(self._next, Endpoint(*addresses[self._next]), self._timeout)
            self._send(json.dumps(addresses).encode())

    def listen(self, deliver: Callable[[Step | StageLost], None]) -> None:
        """Receives on a thread of its own, so that a batch crosses the network while the one before is computed."""

        def receive() -> None:
            try:
                while True:
                    deliver(self._receive())
            except StageLost as error:
                deliver(error)

        for loop in (receive, self._send_heartbeats):
            threading.Thread(target=loop, daemon=True).start()

    def send(self, step: Step) -> None:
        self._send(step.encode())

    def _bind(self, environment: Mapping[str, str]) -> Endpoint:
        family, own = _route_to(self._master)
        port = self._master.port if self._rank == 0 else int(environment.get(LINK_PORT, 0))
        # Otherwise on all addresses, because the one that peers dial may be forwarded to another.
        address = own if _is_loopback(self._master.address) else "::" if family == socket.AF_INET6 else "0.0.0.0"
        self._incoming.ipv6 = family == socket.AF_INET6
        try:
            self._incoming.bind(f"tcp://{Endpoint(address, port)}")
        except zmq.ZMQError as error:
            problem = f"stage {self._rank} cannot listen on port {port}: {error.strerror}"
            raise Refused(Finding(problem, "end the program that holds it, or start again")) from None
        return Endpoint(environment.get(LINK_ADDRESS, own), int(self._incoming.last_endpoint.rpartition(b":")[2]))

    def _dial(self, stage: int, where: Endpoint, timeout: float | None) -> tuple[Any, Any]:
        """Returns a socket that has passed its handshake, and one that becomes readable when it is disconnected."""
        outgoing = self._context.socket(zmq.PUSH)
        outgoing.curve_serverkey = zmq.curve_public(self._secret)
        outgoing.curve_publickey, outgoing.curve_secretkey = zmq.curve_keypair()
        address = socket.getaddrinfo(*where, type=socket.SOCK_STREAM)[0][4][0]
        outgoing.ipv6, outgoing.sndhwm = ":" in str(address), 0  # the scheduler limits what is in flight
        monitor = outgoing.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        outgoing.connect(f"tcp://{Endpoint(str(address), where.port)}")
        if not monitor.poll(timeout and int(timeout * 1000)):
            problem = f"stage {self._rank} cannot reach stage {stage} at {where}"
            raise Refused(Finding(problem, "open that port in the firewall between the two hosts"))
        if recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED:
            problem = f"stage {stage} at {where} turned stage {self._rank} away: Connection closed by peer"
            raise Refused(Finding(problem, f"if that stage still runs, give all stages the same {LINK_KEY}"))
        return outgoing, monitor

    def _send_heartbeats(self) -> None:
        while True:
            self._send(b"")
            time.sleep(self._timeout / 6)

    def _send(self, message: bytes | bytearray) -> None:
        # It would block only with no peer, which the receiving thread reports.
        with self._sending, contextlib.suppress(zmq.Again):
            self._outgoing.send(message, zmq.NOBLOCK)

    def _receive(self) -> Step:
        while True:
            readable = zmq.select([self._incoming, self._monitor], [], [], self._timeout)[0]
            if self._monitor in readable:
                raise _closed(self._next)
            if not readable:
                raise StageLost(f"lost stage {(self._rank - 1) % self._stages}: Timed out after {self._timeout:g} s")
            if message := self._incoming.recv():
                return Step.decode(bytearray(message))


def _closed(stage: int) -> StageLost:
    return StageLost(f"lost stage {stage}: Connection closed by peer")


def _master(environment: Mapping[str, str]) -> Endpoint:
    port = int(environment["MASTER_PORT"])
    held_by_torchrun = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Endpoint(environment["MASTER_ADDR"], port + 1 if held_by_torchrun else port)


def _secret_key(environment: Mapping[str, str]) -> bytes:
    if not environment.get(LINK_KEY):
        log.warning("warning: %s is not set, so whoever knows the run's id can connect to the stages", LINK_KEY)
    secret = environment.get(LINK_KEY) or environment.get("TORCHELASTIC_RUN_ID", "")
    return bytes(z85.encode(hashlib.sha256(f"ddpctl link {secret}".encode()).digest()))


def _route_to(master: Endpoint) -> tuple[int, str]:
    """Returns the address family, and this host's address on the way to the first stage. Nothing is sent."""
    try:
        family, kind, _, _, where = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(where)
            return family, str(where[0]) if _is_loopback(master.address) else probe.getsockname()[0]
    except OSError as error:
        raise Refused(Finding(f"no way to the first stage at {master}: {error}", "check MASTER_ADDR")) from None


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False

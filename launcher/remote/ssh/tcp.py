"""The TCP connection under paramiko."""

import contextlib
import errno
import queue
import socket
import sys
import threading
import time
from typing import Any

from launcher.remote.ssh import failures
from launcher.remote.ssh.settings import SshSettings

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
# A peer that vanishes is given up after about 45 s, as with the ServerAliveInterval that the system's ssh is given.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 15,
    "TCP_KEEPALIVE": 15,  # macOS's name for TCP_KEEPIDLE
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 45_000,
}


class Wire(socket.socket):
    def recv(self, size: int, flags: int = 0, /) -> bytes:
        # sshd leaves Nagle's algorithm on without a terminal, so each delayed ACK of ours would hold its next
        # small packet for 40 ms. Linux forgets this option as it goes.
        if sys.platform == "linux":
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return super().recv(size, flags)

    def hang_up(self) -> None:
        """Wake every thread that is blocked on this socket, which `close` does not."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)


def connect(settings: SshSettings) -> Wire:
    deadline = time.monotonic() + settings.connect_timeout
    addresses = _resolve(settings)
    error: OSError = TimeoutError()
    for tried, (family, _, _, _, address) in enumerate(addresses):
        try:
            # Each address gets a share of the time, so a dead IPv6 one leaves some for the IPv4 one behind it.
            return _dial(family, address, max(0.1, (deadline - time.monotonic()) / (len(addresses) - tried)))
        except OSError as raised:
            error = raised
    if isinstance(error, TimeoutError):
        raise failures.silent(settings.place, settings.connect_timeout)
    if isinstance(error, ConnectionRefusedError):
        raise failures.refused(settings.place)
    if isinstance(error, ConnectionResetError):
        raise failures.dropped(settings.place)
    if error.errno == errno.EMFILE:
        raise error
    if sys.platform == "darwin" and error.errno == errno.EHOSTUNREACH:
        raise failures.NeedsSystemSsh  # Local Network privacy can block Python, but not Apple's ssh
    raise failures.no_route(settings.place, error.strerror or str(error))


def _dial(family: int, address: Any, timeout: float) -> Wire:
    wire = Wire(family, socket.SOCK_STREAM)
    try:
        wire.settimeout(timeout)
        wire.connect(address)
    except OSError:
        wire.close()
        raise
    with contextlib.suppress(OSError):
        wire.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                wire.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return wire


def _resolve(settings: SshSettings) -> list[Any]:
    family = _FAMILIES.get(settings.get("addressfamily") or "any", socket.AF_UNSPEC)
    answer: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()

    def look_up() -> None:
        try:
            answer.put(socket.getaddrinfo(settings.hostname, settings.port, family, socket.SOCK_STREAM))
        except (OSError, UnicodeError):
            answer.put([])

    threading.Thread(target=look_up, daemon=True).start()  # getaddrinfo has no time limit of its own
    try:
        addresses = answer.get(timeout=settings.connect_timeout)
    except queue.Empty:
        raise failures.ConnectFailure(
            f"looking up the name {settings.hostname} took more than {settings.connect_timeout:g} s",
            "check this machine's DNS settings, or use the host's IP address",
        ) from None
    if not addresses:
        raise failures.unknown_name(settings.hostname)
    return addresses

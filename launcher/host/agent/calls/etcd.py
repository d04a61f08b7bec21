"""Looking at an etcd program, or at an existing rendezvous."""

import os
import subprocess
from typing import NamedTuple, Optional

from launcher.contract.errors import Finding, Refused
from launcher.host.agent.calls.net import CONNECT_TIMEOUT
from launcher.host.agent.session import Session
from launcher.host.agent.tools import find_program
from launcher.host.net.sockets import connect
from launcher.host.programs.etcd import environment


class Etcd(NamedTuple):
    path: str
    has_v2: bool


class EtcdAnswer(NamedTuple):
    error: Optional[str] = None  # why the endpoint could not be reached
    has_v2: bool = False


def find(session: Session) -> Optional[Etcd]:
    path = find_program(session.system, "etcd", session.folder("~"), os.environ, ())
    if path is None:
        return None
    try:
        usage = subprocess.run(
            [path, "--help"], stdin=subprocess.DEVNULL, capture_output=True, env=environment(), timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(Finding(f"{path} does not run: {error}", "install etcd again")) from None
    return Etcd(path, b"--enable-v2" in usage.stdout + usage.stderr)


def ask(session: Session, address: str, port: int) -> EtcdAnswer:
    """Asks a running etcd, over plain HTTP, whether it has the v2 API."""
    try:
        with connect(address, port, CONNECT_TIMEOUT) as connection, connection.makefile("rb") as reply:
            connection.sendall(b"GET /v2/machines HTTP/1.0\r\n\r\n")
            return EtcdAnswer(has_v2=reply.readline(200).split()[1:2] == [b"200"])
    except OSError as error:
        return EtcdAnswer(error.strerror or str(error))

"""Looking at an etcd program, or at an existing rendezvous."""

from __future__ import annotations

import os
import subprocess

from launcher.contract.errors import Finding, Refused
from launcher.host.programs.etcd import environment
from launcher.host.session import Session
from launcher.host.sockets import connect
from launcher.host.tools import find_program


def find(session: Session) -> dict[str, object] | None:
    path = find_program(session.system, "etcd", session.folder("~"), os.environ, ())
    if path is None:
        return None
    try:
        usage = subprocess.run(
            [path, "--help"], stdin=subprocess.DEVNULL, capture_output=True, env=environment(), timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(Finding(f"{path} does not run: {error}", "install etcd again")) from None
    return {"path": path, "v2": b"--enable-v2" in usage.stdout + usage.stderr}


def ask(session: Session, address: str, port: int, http: bool) -> dict[str, object]:
    """Whether the endpoint can be reached, and with `http` what status etcd's v2 API gives."""
    try:
        with connect(address, port, 4) as connection, connection.makefile("rb") as reply:
            if not http:
                return {}
            connection.sendall(b"GET /v2/machines HTTP/1.0\r\n\r\n")
            words = reply.readline(200).split()
            return {"status": words[1].decode("ascii", "replace") if len(words) > 1 else "nothing"}
    except OSError as error:
        return {"error": error.strerror or str(error)}

"""What torchrun starts in place of a rank. See `supervisor/torchrun.py`."""

from __future__ import annotations

import os
import signal
import socket
import sys

from launcher.host.net.sockets import JsonLines, connect


def main() -> None:
    port, _, token = os.environ["DDPCTL_SPAWN_SERVER"].partition(":")
    connection = connect("127.0.0.1", int(port), 10)
    connection.settimeout(None)
    lines = JsonLines(connection)
    wanted = ("RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")
    env = {name: value for name, value in os.environ.items() if any(part in name for part in wanted)}
    lines.send({"token": token, "env": env})
    signal.signal(signal.SIGTERM, lambda *_: connection.shutdown(socket.SHUT_WR))
    try:
        sys.exit(lines.receive_one()["code"])
    except (EOFError, OSError):
        sys.exit(1)

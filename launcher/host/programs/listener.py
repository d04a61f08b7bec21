"""Answers probes in the job's own Python, since firewalls on macOS and Windows go by program. Ends with its stdin."""

from __future__ import annotations

import json
import sys

from launcher.host.net.probes import Answerer
from launcher.host.net.sockets import listen
from launcher.host.system.places import running_program

MARK = "listening "


def main() -> None:
    answerer, server = Answerer(), listen("", 0)
    answerer.hold(server)
    print(MARK + json.dumps([server.getsockname()[1], answerer.token, running_program()]), flush=True)
    sys.stdin.read()

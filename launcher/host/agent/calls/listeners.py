"""A port that the job's own Python holds open, for `doctor`."""

import json
import os
import subprocess
import threading
from typing import NamedTuple, Optional

from launcher.host.agent.session import Session
from launcher.host.programs import listener
from launcher.host.system.environment import compose

TIMEOUT = 30.0


class Listener(NamedTuple):
    port: int
    token: str  # what the port answers with
    program: str  # as a firewall knows it


def start(session: Session, python: str, env: dict[str, str]) -> Optional[Listener]:
    """Has `python` listen until the agent ends. Returns None if it does not get that far."""
    argv = [python, os.path.join(session.library, "run.py"), listener.__name__]
    try:
        process = subprocess.Popen(
            argv, env=compose(env), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return None
    assert process.stdin and process.stdout
    session.cleanup.callback(process.stdin.close)
    impatience = threading.Timer(TIMEOUT, process.kill)
    impatience.start()
    try:
        for line in process.stdout:
            if said := line.decode("utf-8", "replace").partition(listener.MARK)[2]:
                return Listener(*json.loads(said))
        return None
    finally:
        impatience.cancel()

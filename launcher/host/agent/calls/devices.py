"""Measuring this host's devices with the server's own Python."""

import contextlib
import hashlib
import json
import os
import subprocess
from typing import Optional

from launcher.contract.devices import MARK, PROBE
from launcher.host.agent.session import Session
from launcher.host.runs.rundir import write_whole
from launcher.host.system.environment import compose

TIMEOUT = 120.0


def measure(
    session: Session, python: str, env: dict[str, str], engine: str, ranks: int, setup: str
) -> Optional[list[float]]:
    """Returns a speed for each rank, or None if the probe fails. An answer is kept until the `setup` changes."""
    name = hashlib.sha256(json.dumps([python, env, engine, ranks, setup], sort_keys=True).encode()).hexdigest()[:16]
    path = os.path.join(session.state, "cache", f"speed-{name}.json")
    with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
        return list(json.load(file))
    argv = [python, os.path.join(session.library, "run.py"), PROBE, engine, str(ranks)]
    try:
        variables = compose(env, [os.path.dirname(python)])
        done = subprocess.run(argv, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        answer = done.stdout.decode("utf-8", "replace").partition(MARK)[2].partition("\n")[0]
        speeds = list(json.loads(answer))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_whole(path, answer)
    return speeds

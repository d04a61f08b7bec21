"""The way from llama-server to its workers, whose own protocol lets anyone in.

The first host keeps one of the bridge's gates on the master's port. The others dial it, and listen only on loopback.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from launcher.contract.bridge import CERTIFICATE_FILE
from launcher.contract.variables import RUN_DIR
from launcher.host.supervisor.bridge.gate import GREETING_WAIT, RETRY_PAUSE, Gate

_SERVICE = "rpc"


def offer(host: str, first: str, port: int) -> None:
    """Let the first host reach a port on this host's loopback, for as long as this process lives."""
    _gate(host, first, {_SERVICE: port})


def reach(first: str, workers: Sequence[str], timeout: float) -> list[int]:
    """Wait until every worker listens. Returns the ports on this host's loopback that lead to them."""
    gate, deadline = _gate(first, first, {}), time.monotonic() + timeout
    for worker in workers:
        while error := _try(gate, worker, min(timeout, GREETING_WAIT)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"Timed out waiting for the RPC worker on {worker}: {error}")
            time.sleep(RETRY_PAUSE)
    return [gate.forward(worker, _SERVICE) for worker in workers]


def _try(gate: Gate, worker: str, timeout: float) -> OSError | None:
    try:
        gate.connect(worker, _SERVICE, timeout).close()
    except OSError as error:
        return error
    return None


def _gate(host: str, first: str, services: Mapping[str, int]) -> Gate:
    gates = {first: (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))}
    return Gate(host, gates, os.path.join(os.environ[RUN_DIR], CERTIFICATE_FILE), services)

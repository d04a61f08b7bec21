"""Dialling other hosts' agents."""

from __future__ import annotations

import queue
import threading
import time
from typing import Any

from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data
from launcher.host.probes import reach
from launcher.host.session import Session

TIMEOUT = 4.0


def dial(session: Session, dials: list[dict[str, Any]], hasty: bool = False) -> list[Reach]:
    """All at once. If `hasty`, stop waiting soon after every port has been reached by some address."""
    wanted = [from_data(Dial, item) for item in dials]
    results = {item: Reach(item, "pending") for item in wanted}
    finished: queue.SimpleQueue[Reach] = queue.SimpleQueue()
    for item in results:
        threading.Thread(target=lambda item=item: finished.put(reach(item, TIMEOUT)), daemon=True).start()
    began, deadline = time.monotonic(), None
    unreached = {(item.host, item.port) for item in wanted}
    for _ in range(len(results)):
        try:
            result = finished.get(timeout=deadline and max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            break
        results[result.dial] = result
        if result.ok:
            unreached.discard((result.dial.host, result.dial.port))
        if hasty and not unreached and deadline is None:
            deadline = time.monotonic() + 0.15 + 2 * (time.monotonic() - began)
    return [results[item] for item in wanted]

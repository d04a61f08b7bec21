"""How a bridged run's hosts reach each other."""

from typing import Literal, NamedTuple

from launcher.contract.status import Endpoint

Collectives = Literal["auto", "native", "bridge"]

# In the run directory:
CERTIFICATE_FILE = "bridge.pem"
NOTES_FILE = "bridge-notes.txt"


class BridgePlan(NamedTuple):
    """While a run is queued it has no islands, and a gate with port 0 takes a free one once the run is placed."""

    reason: str  # why the run needs it
    gates: dict[str, Endpoint]  # of the hosts that all others can dial; the first relays for the rest
    islands: tuple[tuple[int, ...], ...]  # ranks that use Gloo or NCCL among themselves

"""What a supervisor tells its ranks about the bridge."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

VARIABLE = "DDPCTL_BRIDGE"
# torch 2.6 forgets a Python `Work` that only its C++ holds, and then waits for it forever.
OLDEST_TORCH, NEWEST_TORCH = (2, 7), (2, 14)


@dataclass(frozen=True)
class Layout:
    hosts: list[str]  # by rank
    gates: dict[str, tuple[str, int]]  # of the hosts that can be dialled; the first relays for the others
    islands: list[list[int]]
    host: str  # this one
    local_port: int  # this host's gate, on loopback
    token: str  # for `local_port`
    certificate: str  # the path of the run's certificate and key
    attempt: int
    peer_timeout: float
    notes: str  # the path of the file whose lines `status` shows

    @classmethod
    def parse(cls, text: str) -> Layout:
        return cls(**json.loads(text))

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @property
    def relay(self) -> str:
        return next(iter(self.gates))

    def meeting_host(self, sender: int, receiver: int) -> str:
        """Choose the gate that both ends of a stream dial."""
        ends = self.hosts[receiver], self.hosts[sender]
        if ends[0] == ends[1]:
            return ends[0]
        return next((host for host in ends if host in self.gates), self.relay)

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"


def unsupported_torch(version: str) -> str | None:
    """Say why the bridge does not run on this torch, or return None. It replaces parts of torch that are private."""
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if OLDEST_TORCH <= release <= NEWEST_TORCH:
        return None
    return "the bridge needs torch {}.{} to {}.{}, and this is {}".format(*OLDEST_TORCH, *NEWEST_TORCH, version)

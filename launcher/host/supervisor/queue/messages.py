"""What the hosts of a queued run and its placer tell each other. Each message holds its sender's whole state."""

from typing import Literal, NamedTuple, Optional

from launcher.contract.history import EndState, Verdict


class Booking(NamedTuple):
    """A placement. Its hosts first hold their shares, and it can be taken back until all of them do."""

    number: int
    trial: int
    shares: dict[str, int]  # units, by host
    ports: Optional[dict[str, tuple[int, ...]]] = None  # by host, once all hold their shares

    @property
    def firm(self) -> bool:
        return self.ports is not None


class TrialEnd(NamedTuple):
    trial: int
    state: EndState
    exit_code: Optional[int]


class Offer(NamedTuple):
    free: int = 0  # units that nobody uses, and that no earlier ticket waits for
    booking: int = -1  # the latest that this host has answered
    answer: Literal["none", "held", "refused", "started"] = "none"
    ports: tuple[int, ...] = ()  # with held
    stop: bool = False
    ends: Optional[tuple[TrialEnd, ...]] = None  # once no trial is left to start, and this host's have ended


class Call(NamedTuple):
    booking: Optional[Booking] = None
    queued: bool = False  # the hosts have too few free units
    closed: bool = False  # nothing is left to place
    verdict: Optional[Verdict] = None

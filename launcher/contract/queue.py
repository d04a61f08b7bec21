"""Claims on GPUs, and what a queued run asks for.

A unit is a GPU, by nvidia-smi's number. On a host with no NVIDIA GPU it is a slot.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Optional

from launcher.contract import wording

MAX_TRIALS = 1000
MAX_TICKET = 2**53


class Ticket(NamedTuple):
    """A run's place in the queue. Every host sorts tickets alike, so no two runs wait for each other."""

    number: int  # one more than any that its hosts had, so a wrong clock cannot jump the queue
    time: int  # in microseconds; it orders runs that were submitted together
    run: str


class GpuClaim(NamedTuple):
    """A run holds these units, or with a `ticket` waits for some of them. Other users and later releases read this."""

    job: str
    run: str
    units: tuple[int, ...]
    user: str = ""
    trial: Optional[int] = None
    ticket: Optional[Ticket] = None
    gpus: int = 0  # with a ticket: how many it needs, on all hosts together
    waits: bool = False  # with a ticket: it stays until it has them


class GpuProcess(NamedTuple):
    pid: int
    gpu: int
    user: Optional[str] = None
    command: Optional[str] = None
    memory_bytes: Optional[int] = None


class Occupancy(NamedTuple):
    """Who uses a host's units."""

    folder: str = ""  # that holds the claims
    claims: tuple[GpuClaim, ...] = ()
    processes: tuple[GpuProcess, ...] = ()


class Units(NamedTuple):
    """The units that a run takes on one host. While it is queued, those that it may choose from."""

    folder: str
    numbers: tuple[int, ...]
    are_gpus: bool


class Candidate(NamedTuple):
    """A host on which a queued run may be placed."""

    address: str
    units: int
    most_ranks: int
    island: int = 0  # in a bridged run, hosts with the same number use Gloo or NCCL among themselves


class Request(NamedTuple):
    ticket: Ticket
    gpus: int  # for the run, or for each trial
    wait: bool
    candidates: dict[str, Candidate]  # in the order of their ranks
    sweep: Optional[dict[str, tuple[str, ...]]] = None  # each name's values
    keeps_all_hosts: bool = False  # those not chosen stay with no rank, since one may have the newest shared file

    @property
    def trials(self) -> int:
        return math.prod(map(len, (self.sweep or {}).values()))

    def values(self, trial: int) -> dict[str, str]:
        """Returns the values of a trial. Trials count from 0, and the last name changes fastest."""
        found = {}
        for name, values in reversed((self.sweep or {}).items()):
            trial, index = divmod(trial, len(values))
            found[name] = values[index]
        return dict(reversed(found.items()))


def trial_source(trial: int, source: str) -> str:
    """Names a trial's log among those of its sweep: "trial7" for rank 0, "trial7-1" for rank 1."""
    return f"trial{trial}" if source == "0" else f"trial{trial}-{source}"


def noun(are_gpus: bool) -> str:
    return "GPU" if are_gpus else "slot"


def busy_units(units: Units, claims: Iterable[GpuClaim], processes: Sequence[GpuProcess]) -> list[str]:
    """Says who has each of the units that are not free, as in "GPU 0-1: job resnet of ann"."""
    holders = {
        process.gpu: f"pid {process.pid}{f' ({process.command})' if process.command else ''}"
        + (f" of {process.user}" if process.user else "")
        for process in processes
    }
    holders.update({unit: f"job {c.job} of {c.user}" for c in claims if c.ticket is None for unit in c.units})
    groups: dict[str, list[int]] = {}
    for unit in units.numbers:
        if unit in holders:
            groups.setdefault(holders[unit], []).append(unit)
    return [f"{noun(units.are_gpus)} {wording.spans(own)} is in use by {holder}" for holder, own in groups.items()]

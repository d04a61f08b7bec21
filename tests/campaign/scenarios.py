"""What one trial does. All of it follows from the trial's seed."""

import random
from dataclasses import dataclass

BEFORE_RANKS = ("sync", "launch")
WITH_RANKS = ("start-up", "running", "restart", "stop")
# Each fault, with the moments at which it can strike.
RANK_FAULTS = {
    "raise": WITH_RANKS,
    "exit": WITH_RANKS,
    "segfault": WITH_RANKS,
    "kill": WITH_RANKS,
    "hang": WITH_RANKS,
    "linger": ("running", "restart"),  # raises, drops its connections, and exits long after its victims
    "leave": ("running", "restart"),  # exits with 0 while the others need it
}
FAULTS = {
    **RANK_FAULTS,
    "supervisor-killed": ("launch", *WITH_RANKS),
    "hub-killed": ("launch", *WITH_RANKS),
    "short-cut": BEFORE_RANKS + WITH_RANKS,
    "long-cut": BEFORE_RANKS + WITH_RANKS,
    "reboot": BEFORE_RANKS + WITH_RANKS,
    "controller-killed": BEFORE_RANKS + WITH_RANKS,
    "controller-cut": BEFORE_RANKS + WITH_RANKS,
    "disk-full": BEFORE_RANKS + WITH_RANKS,
    "two-controllers": BEFORE_RANKS + WITH_RANKS,
    "log-cap": ("running", "restart"),
}
PAIRS = [(fault, moment) for fault, moments in FAULTS.items() for moment in moments]
GLOO_SHARE = 0.25  # of the trials that can use it: importing torch costs more than all the rest of a trial


@dataclass(frozen=True)
class Scenario:
    seed: int
    fault: str
    moment: str
    procs: tuple[int, ...]
    host: int  # the one that is struck, from 1
    rank: int  # the one that fails, if any does
    delay: float  # from the moment's beginning to the fault, as a share of the moment's usual length
    length: float  # of a cut, as a share of the longest that it may be
    gloo: bool
    recovers: bool  # a restart is left for a rank's fault; a full disk is freed
    ends_well: bool  # a job that outlives its fault succeeds; else a rank raises
    bridge: bool = False  # the hub, and with `gloo` the collectives, go through it

    def __str__(self):
        target = f"rank {self.rank}" if self.fault in RANK_FAULTS else f"node{self.host}"
        carriers = ", Gloo" * self.gloo + ", bridged" * self.bridge
        return f"seed {self.seed}: {self.fault} at {self.moment}, {target} of {self.procs}{carriers}"

    def host_of(self, rank):
        return [f"node{number}" for number, count in enumerate(self.procs, 1) for _ in range(count)][rank]


def scenario(seed, bridge=False):
    """Consecutive seeds go through every pair of fault and moment."""
    rng = random.Random(seed)
    fault, moment = PAIRS[seed % len(PAIRS)]
    procs = rng.choice([(1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 1, 2)])
    host = {"hub-killed": 1, "supervisor-killed": rng.choice([2, 3])}.get(fault, rng.choice([1, 2, 3]))
    # A silent import of torch would itself count as a hang.
    gloo = (rng.random() < GLOO_SHARE or bridge) and moment in ("start-up", "running") and fault != "hang"
    delay, length = rng.random(), rng.random()
    recovers, ends_well = rng.random() < 0.3, rng.random() < 0.5
    return Scenario(
        seed, fault, moment, procs, host, rng.randrange(sum(procs)), delay, length, gloo, recovers, ends_well, bridge
    )

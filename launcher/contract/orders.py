"""What supervisors and the hub tell each other.

Each message holds its sender's whole state and is repeated every second, so a lost connection loses nothing.
"""

from typing import NamedTuple, Optional

from launcher.contract.history import Failure, Verdict

BEAT = 1.0
# A cut is timed from the last beat before it to the first after it, which overstates it by up to this much.
CUT_SLACK = 3.0


class Report(NamedTuple):
    attempt: int = -1
    phase: str = "idle"  # idle, spawning, running, done (all ended well), halting or gone (nothing is left)
    failure: Optional[Failure] = None
    stop: bool = False
    quiet: Optional[float] = None  # seconds without output; None with no rank alive
    api_healthy: bool = False
    reached: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()  # live ranks that have not reached rank 0
    dumped: int = 0
    survivors: bool = False  # with gone: something outlived SIGKILL
    arriving: bool = False  # its torchrun has not yet started any rank


class Order(NamedTuple):
    action: str = "wait"  # wait, run, halt or finish
    attempt: int = 0
    restart: bool = False  # with halt: another attempt is to follow
    dump: int = 0  # stacks are due whenever this rises
    hung: bool = False
    notes: tuple[str, ...] = ()
    verdict: Optional[Verdict] = None
    hosts: int = 0  # in an elastic run, how many hosts with ranks are still in it

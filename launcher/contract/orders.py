"""What supervisors and the hub tell each other.

Each message holds its sender's whole state and is repeated every second, so a lost connection loses nothing.
"""

from typing import Literal, NamedTuple, Optional

from launcher.contract.groups import GroupCall
from launcher.contract.history import Action, Failure, Verdict
from launcher.contract.sharing import ShareOrder, ShareReport

BEAT = 1.0
# A cut is timed from the last beat before it to the first after it, which overstates it by up to this much.
CUT_SLACK = 3.0

# "done": every rank has exited with 0. "gone": the attempt was halted, and none of its processes is left.
Phase = Literal["idle", "spawning", "running", "done", "halting", "gone"]


class Report(NamedTuple):
    attempt: int = -1
    phase: Phase = "idle"
    failure: Optional[Failure] = None
    stop: bool = False
    quiet: Optional[float] = None  # seconds without output; None with no rank alive
    api_healthy: bool = False
    reached: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()  # live ranks that have not reached rank 0
    dumped: int = 0
    survivors: bool = False  # with gone: something outlived SIGKILL
    arriving: bool = False  # its torchrun has not yet started any rank
    formed: bool = False  # a rank has joined the process group that the launch describes
    calls: tuple[GroupCall, ...] = ()
    left: tuple[int, ...] = ()  # ranks that have exited with 0
    share: Optional[ShareReport] = None

    @property
    def has_attempt(self) -> bool:
        """Whether an attempt has begun on this host, and has not been cleared away."""
        return self.phase not in ("idle", "gone")


class Order(NamedTuple):
    action: Action = "wait"
    attempt: int = 0
    restart: bool = False  # with halt: another attempt is to follow
    dump: int = 0  # stacks are due whenever this rises
    hung: bool = False
    notes: tuple[str, ...] = ()
    verdict: Optional[Verdict] = None
    hosts: int = 0  # in an elastic run, how many hosts with ranks are still in it
    share: Optional[ShareOrder] = None

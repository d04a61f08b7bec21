"""The entries of a run's journal on one host, and what they add up to.

Times are Unix times by the hub's clock, which every supervisor follows, so they compare across hosts.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Optional, Union, get_args

from launcher.contract.errors import Finding
from launcher.contract.facts import Process
from launcher.contract.groups import GroupTrouble
from launcher.contract.plan import RunPlan
from launcher.contract.sources import is_rank

VANISHED = "its supervisor was killed, or it rebooted"
SHUT_DOWN = "its supervisor got SIGTERM, as at a shutdown"
ORDERS_KEPT = 8

EndState = Literal["succeeded", "failed", "stopped"]
HaltReason = Literal["succeeded", "failed", "stopped", "restart"]
Action = Literal["wait", "run", "halt", "finish"]


class Begun(NamedTuple):
    time: float
    supervisor: Process


class Queued(NamedTuple):
    """What a run that has not been placed waits for on this host, written whenever that changes."""

    time: float
    waits_for: str


class Dialled(NamedTuple):
    """How far the latest try to reach the hub came, written whenever that changes."""

    time: float
    outcome: Literal["ok", "resolve", "connect"]  # or else the step that failed
    address: Optional[str] = None  # literal
    error: Optional[str] = None


class Ordered(NamedTuple):
    """A new order from the hub."""

    time: float
    action: Action
    attempt: int
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.action} (attempt {self.attempt}{self.detail and ', '}{self.detail})"


class Attempted(NamedTuple):
    time: float
    attempt: int
    clock_offset: float = 0.0  # the hub's clock less this host's


class Spawned(NamedTuple):
    time: float
    source: str
    process: Process
    generation: int = 0  # in an elastic run, rises each time torchrun starts this host's ranks again


class Reached(NamedTuple):
    """A rank has connected to rank 0."""

    time: float
    source: str


class Halting(NamedTuple):
    """The attempt is being ended. This is written before any signal is sent."""

    time: float
    reason: HaltReason


class Unwinding(NamedTuple):
    """What a Python rank was doing just before it was told to end."""

    uncaught: bool = False
    exiting: bool = False
    traceback: Optional[str] = None


class Exited(NamedTuple):
    time: float
    source: str
    code: int  # 128 + N after signal N
    signal: Optional[str] = None
    ended_by_us: bool = False
    onset: Optional[float] = None  # when its last traceback appeared, which may be long before it exits
    stderr: str = ""  # the end of it
    unwinding: Optional[Unwinding] = None
    stack: Optional[str] = None

    @property
    def began(self) -> float:
        return self.onset or self.time


class Condition(NamedTuple):
    """The job's health, written whenever it changes."""

    time: float
    api_healthy: bool = False
    hung: bool = False
    notes: tuple[str, ...] = ()
    forming: bool = False  # it is not known yet whether the ranks will form one process group


class Dumped(NamedTuple):
    """The stacks of a silent job."""

    time: float
    stacks: dict[str, str]


class Failure(NamedTuple):
    """A failed process, as the hub hears of it."""

    host: str
    source: str
    time: float
    code: int
    victim: bool
    error: str = ""  # the last line of its stderr that names an exception


class Verdict(NamedTuple):
    state: EndState
    reason: Optional[Literal["rank", "lost", "hang", "group", "files", "queue", "trials"]] = None  # of a failure
    host: Optional[str] = None  # the lost host, or the one that could not get the shared files
    detail: str = ""
    since: Optional[float] = None  # when the lost host was last heard
    failure: Optional[Failure] = None
    absent: tuple[str, ...] = ()  # the hosts that the hub waited for in vain
    trouble: Optional[GroupTrouble] = None  # with the reason "group"


class Ended(NamedTuple):
    time: float
    verdict: Verdict
    survivors: tuple[int, ...] = ()  # pids that outlived SIGKILL


def outlived(pids: Iterable[int]) -> Finding:
    remedy = "it is stuck in a driver or on a disk, or runs as another user; a reboot ends it"
    return Finding(f"pid {', '.join(map(str, pids))} outlived SIGKILL", remedy)


Entry = Union[Begun, Queued, Dialled, Ordered, Attempted, Spawned, Reached, Halting, Exited, Condition, Dumped, Ended]
ENTRIES: dict[str, type[Entry]] = {kind.__name__.lower(): kind for kind in get_args(Entry)}


class Life(NamedTuple):
    """One process of the latest attempt."""

    spawned: Optional[Spawned] = None
    reached: bool = False
    exited: Optional[Exited] = None


class History(NamedTuple):
    lives: dict[str, Life]
    begun: Optional[Begun] = None
    attempt: int = -1
    clock_offset: float = 0.0
    started: Optional[float] = None  # the first attempt
    halting: Optional[Halting] = None
    condition: Condition = Condition(0.0)
    dumped: Optional[Dumped] = None
    ended: Optional[Ended] = None
    dialled: Optional[Dialled] = None
    orders: tuple[Ordered, ...] = ()  # the latest few
    queued: Optional[Queued] = None


class Vitals(NamedTuple):
    cpu_percent: Optional[float] = None
    memory_bytes: Optional[int] = None
    gpu_percent: Optional[float] = None
    gpu_memory_bytes: Optional[int] = None
    last_line: Optional[str] = None
    last_line_time: Optional[float] = None


class TrialView(NamedTuple):
    plan: RunPlan
    history: History
    alive: bool
    last_line: Optional[str] = None


class View(NamedTuple):
    """One run, as one host knows it now."""

    plan: RunPlan
    history: History
    alive: bool  # its supervisor
    now: float
    workdir: str = ""
    vitals: Optional[dict[str, Vitals]] = None
    host: str = ""  # its name in this run, which the hosts file may since have changed
    trials: tuple[TrialView, ...] = ()  # of a sweep: those that were placed on this host


def fold(entries: Iterable[Entry]) -> History:
    history = History({})
    generation = 0
    for entry in entries:
        lives = history.lives
        if isinstance(entry, Begun):  # a host that joins a run again starts afresh
            history = History({}, entry)
        elif isinstance(entry, Attempted):
            history = History(
                lives={},
                begun=history.begun,
                attempt=entry.attempt,
                clock_offset=entry.clock_offset,
                started=history.started or entry.time,
                dialled=history.dialled,
                orders=history.orders,
            )
        elif isinstance(entry, Spawned):
            if entry.generation != generation:
                generation = entry.generation
                for source in [source for source in lives if is_rank(source)]:
                    del lives[source]
            lives[entry.source] = Life(entry)
        elif isinstance(entry, Reached):
            lives[entry.source] = lives.get(entry.source, Life())._replace(reached=True)
        elif isinstance(entry, Exited):
            lives[entry.source] = lives.get(entry.source, Life())._replace(exited=entry)
        elif isinstance(entry, Halting):
            history = history._replace(halting=entry)
        elif isinstance(entry, Condition):
            history = history._replace(condition=entry)
        elif isinstance(entry, Dumped):
            history = history._replace(dumped=entry)
        elif isinstance(entry, Queued):
            history = history._replace(queued=entry)
        elif isinstance(entry, Dialled):
            history = history._replace(dialled=entry)
        elif isinstance(entry, Ordered):
            history = history._replace(orders=(*history.orders, entry)[-ORDERS_KEPT:])
        else:
            history = history._replace(ended=entry)
    return history

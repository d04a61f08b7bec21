"""The entries of a run's journal on one host, and what they add up to.

Times are Unix times by the hub's clock, which every supervisor follows, so they compare across hosts.
"""

from collections.abc import Iterable
from typing import NamedTuple, Optional, Union

from launcher.contract.errors import Finding
from launcher.contract.facts import Process
from launcher.contract.plan import RunPlan

VANISHED = "its supervisor was killed, or it rebooted"


class Begun(NamedTuple):
    time: float
    supervisor: Process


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
    """Written before any signal is sent."""

    time: float
    reason: str  # succeeded, failed, stopped or restart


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
    """Written whenever one of these changes."""

    time: float
    api_healthy: bool = False
    hung: bool = False
    notes: tuple[str, ...] = ()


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


class Verdict(NamedTuple):
    state: str  # succeeded, failed or stopped
    reason: Optional[str] = None  # of a failure: rank, lost or hang
    host: Optional[str] = None  # the lost host
    detail: str = ""
    since: Optional[float] = None  # when the lost host was last heard
    failure: Optional[Failure] = None


class Ended(NamedTuple):
    time: float
    verdict: Verdict
    survivors: tuple[int, ...] = ()  # pids that outlived SIGKILL


def outlived(pids: Iterable[int]) -> Finding:
    remedy = "it is stuck in a driver or on a disk, or runs as another user; a reboot ends it"
    return Finding(f"pid {', '.join(map(str, pids))} outlived SIGKILL", remedy)


Entry = Union[Begun, Attempted, Spawned, Reached, Halting, Exited, Condition, Dumped, Ended]
ENTRIES: dict[str, type[Entry]] = {
    kind.__name__.lower(): kind
    for kind in (Begun, Attempted, Spawned, Reached, Halting, Exited, Condition, Dumped, Ended)
}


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


class Vitals(NamedTuple):
    cpu_percent: Optional[float] = None
    memory_bytes: Optional[int] = None
    gpu_percent: Optional[float] = None
    gpu_memory_bytes: Optional[int] = None
    last_line: Optional[str] = None
    last_line_time: Optional[float] = None


class View(NamedTuple):
    """One run, as one host knows it now."""

    plan: RunPlan
    history: History
    alive: bool  # its supervisor
    now: float
    workdir: str = ""
    vitals: Optional[dict[str, Vitals]] = None


def fold(entries: Iterable[Entry]) -> History:
    history = History({})
    generation = 0
    for entry in entries:
        lives = history.lives
        if isinstance(entry, Begun):  # a host that joins a run again starts afresh
            history = History({}, entry)
        elif isinstance(entry, Attempted):
            history = History({}, history.begun, entry.attempt, entry.clock_offset, history.started or entry.time)
        elif isinstance(entry, Spawned):
            if entry.generation != generation:
                generation = entry.generation
                for source in [source for source in lives if source.isdigit()]:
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
        else:
            history = history._replace(ended=entry)
    return history

"""What the verbs return. `--json` prints these records as they are, so fields are only ever added."""

from typing import Any, Literal, NamedTuple, Optional

from launcher.contract.errors import Finding

RunState = Literal["none", "queued", "starting", "running", "restarting", "stopping", "succeeded", "failed", "stopped"]
HostState = Literal[RunState, "unreachable", "lost"]
# A rank is starting, running, succeeded, failed or stopped. If its host has no record of it, it has the host's state.
RankState = HostState
CauseKind = Literal["rank", "lost", "hang", "launch"]

LIVE_STATES: tuple[RunState, ...] = ("queued", "starting", "running", "restarting", "stopping")


class Endpoint(NamedTuple):
    address: str
    port: int

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


Master = Endpoint  # its public name


class HostStatus(NamedTuple):
    name: str
    state: HostState
    detail: Optional[str] = None


class RankStatus(NamedTuple):
    rank: int
    host: str
    state: RankState
    pid: Optional[int] = None
    exit_code: Optional[int] = None  # 128 + N after signal N
    signal: Optional[str] = None
    uptime: Optional[float] = None
    cpu_percent: Optional[float] = None
    memory_bytes: Optional[int] = None
    gpu_percent: Optional[float] = None
    gpu_memory_bytes: Optional[int] = None
    last_line: Optional[str] = None
    last_line_age: Optional[float] = None
    reached_master: Optional[bool] = None


class Cause(NamedTuple):
    host: Optional[str]
    rank: Optional[int]
    summary: str  # "ValueError: batch has 0 rows"
    remedy: Optional[str] = None
    kind: CauseKind = "rank"
    headline: str = ""  # "rank 3 on gpu2 exited with code 1"
    frames: tuple[str, ...] = ()
    victims: tuple[int, ...] = ()  # ranks that failed because of it
    exit_code: int = 1


class StackGroup(NamedTuple):
    """Ranks that have the same stack."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    stack: str
    remedy: Optional[str] = None


class TrialStatus(NamedTuple):
    trial: int
    values: dict[str, str]
    state: HostState
    host: Optional[str] = None
    exit_code: Optional[int] = None
    duration: Optional[float] = None
    last_line: Optional[str] = None
    cause: Optional[Cause] = None


class RunStatus(NamedTuple):
    job: str
    state: RunState
    attempt: int = 0
    master: Optional[Endpoint] = None
    hosts: tuple[HostStatus, ...] = ()
    ranks: tuple[RankStatus, ...] = ()
    cause: Optional[Cause] = None
    run: Optional[str] = None
    started: Optional[float] = None  # Unix time
    duration: Optional[float] = None
    api_healthy: Optional[bool] = None  # None for a job with no API
    hang: tuple[StackGroup, ...] = ()  # the stacks, while the job is silent past hang_after
    notes: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    commit: Optional[str] = None  # None outside a git repository
    dirty: Optional[bool] = None  # the project had changes, or new files, that the commit lacks
    gpus: Optional[int] = None  # that a queued run waits for, or that each trial takes
    trials: tuple[TrialStatus, ...] = ()

    @property
    def live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def exit_code(self) -> int:
        """What `ddpctl run` exits with."""
        if self.state == "succeeded" or self.live:
            return 0
        # Windows has 32-bit codes, which a POSIX shell would cut down, perhaps to 0.
        return self.cause.exit_code if self.cause and 0 < self.cause.exit_code < 256 else 1


class Stopped(NamedTuple):
    job: str
    was_running: bool
    leftovers: int = 0  # processes of dead runs that were ended too


class Measurement(NamedTuple):
    """One row of the table that `test` and `doctor` show."""

    name: str
    ok: bool
    detail: str = ""
    value: Any = None


class Checkup(NamedTuple):
    """The result of `test` or `doctor`."""

    findings: tuple[Finding, ...] = ()
    measurements: tuple[Measurement, ...] = ()

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

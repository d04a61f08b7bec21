"""What a supervisor is to do. Stored as `plan.json` in the run directory, so it never holds a user's secret."""

from typing import Literal, NamedTuple, Optional

from launcher.contract.bridge import BridgePlan
from launcher.contract.facts import Activation
from launcher.contract.queue import Request, Units
from launcher.contract.status import Endpoint

FORMAT = 1
OUTPUTS = "ddpctl-out"  # in the workdir; it has a folder for each run
ON_EXIT_TIMEOUT = 60.0

# "rank": started by the supervisor. "worker": a rank that starts when torchrun says so.
# "service": must live as long as the job.
Role = Literal["rank", "worker", "torchrun", "service"]
OnHang = Literal["report", "restart", "stop"]


class ProcessPlan(NamedTuple):
    source: str  # names its log: a rank's number, "torchrun" or "rendezvous"
    argv: tuple[str, ...]
    env: dict[str, str]
    role: Role = "rank"
    per_attempt: Optional[dict[str, str]] = None  # variables whose value ends with the attempt's number
    ready: Optional[Endpoint] = None  # what comes after it waits until this accepts connections


class HostPlan(NamedTuple):
    name: str
    address: str
    interface: str
    workdir: str
    processes: tuple[ProcessPlan, ...]
    path_first: tuple[str, ...] = ()  # folders that lead PATH
    defaults: Optional[dict[str, str]] = None  # variables to set unless the host already does
    unset: tuple[str, ...] = ()
    files: Optional[dict[str, str]] = None  # written into the run directory
    ports: tuple[int, ...] = ()  # other jobs keep off these, even before a rank has opened them
    machine: str = ""
    units: Optional[Units] = None  # the GPUs or slots that it claims
    origin: Optional[str] = None  # the job's workdir, where `workdir` is a queued run's copy of the code
    import_path: tuple[str, ...] = ()  # of the job's Python, for the record of its packages
    health_url: Optional[str] = None
    activation: Activation = Activation()
    prefixed: bool = False  # each process is started through the user's `prefix`


class Policy(NamedTuple):
    stop_grace: float = 10.0
    peer_timeout: float = 60.0
    max_restarts: int = 0
    hang_after: float = 600.0
    on_hang: OnHang = "report"
    min_hosts: Optional[int] = None  # set in elastic runs, where torchrun owns restarts
    log_size: int = 256 * 10**6
    keep_runs: int = 20
    on_exit: tuple[str, ...] = ()
    join_timeout: Optional[float] = None  # for hosts that start at different times; else peer_timeout applies
    host_wait: Optional[float] = None  # how long a restart waits for a lost host; with None, a loss ends the run
    restart_args: tuple[str, ...] = ()  # added to each rank's command from the second attempt on
    shared: tuple[str, ...] = ()  # paths in the workdir that are kept the same on every host

    @property
    def takes_hosts_back(self) -> bool:
        return self.min_hosts is not None or self.host_wait is not None


class Source(NamedTuple):
    """What a run was made from."""

    command: tuple[str, ...] = ()
    commit: Optional[str] = None
    dirty: Optional[bool] = None


class ApiPlan(NamedTuple):
    """Where a run answers, so that a controller needs no hosts file to reach it."""

    address: Endpoint  # as rank 0's own host reaches it
    health: str = "/health"
    model: Optional[str] = None  # None for the user's own server
    on_llama_cpp: bool = False


class RunPlan(NamedTuple):
    """The part that all hosts share."""

    job: str
    run: str  # "0007-1a2b3c": the number orders runs, whatever the clocks say
    procs: dict[str, int]  # ranks per host, in rank order; the first host holds the hub
    master: Endpoint
    hub: Endpoint
    token: str  # proves to the hub that a supervisor belongs to this run
    policy: Policy
    created: float
    has_api: bool = False
    api: Optional[ApiPlan] = None
    forms_group: bool = True  # its ranks all dial rank 0, which the stages of ddpctl's own server do not
    source: Source = Source()
    queue: Optional[Request] = None  # until it is placed; `procs` then names the hosts that it waits on
    was_queued: bool = False
    trial: Optional[int] = None
    rendezvous: Optional[Endpoint] = None
    bridge: Optional[BridgePlan] = None

    @property
    def hub_host(self) -> str:
        return next(iter(self.procs))

    def ranks(self) -> dict[str, range]:
        ranks, first = {}, 0
        for host, count in self.procs.items():
            ranks[host] = range(first, first + count)
            first += count
        return ranks


class Plan(NamedTuple):
    run: RunPlan
    host: HostPlan
    format: int = FORMAT


def run_number(run: str) -> int:
    return int(run.partition("-")[0])

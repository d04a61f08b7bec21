"""What a supervisor is to do. Stored as `plan.json` in the run directory, so it never holds a user's secret."""

from typing import NamedTuple, Optional

from launcher.contract.status import Master

FORMAT = 1


class ProcessPlan(NamedTuple):
    source: str  # names its log: a rank's number, "torchrun" or "rendezvous"
    argv: tuple[str, ...]
    env: dict[str, str]
    # "rank": started by the supervisor.  "worker": a rank that starts when torchrun says so.
    # "torchrun".  "service": must live as long as the job.
    role: str = "rank"
    per_attempt: Optional[dict[str, str]] = None  # variables whose value ends with the attempt's number
    ready: Optional[Master] = None  # what comes after it waits until this accepts connections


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
    health_url: Optional[str] = None


class Policy(NamedTuple):
    stop_grace: float = 10.0
    peer_timeout: float = 60.0
    max_restarts: int = 0
    hang_after: float = 600.0
    on_hang: str = "report"
    min_hosts: Optional[int] = None  # set in elastic runs, where torchrun owns restarts
    log_size: int = 256 * 10**6
    keep_runs: int = 20


class RunPlan(NamedTuple):
    """The part that all hosts share."""

    job: str
    run: str  # "0007-1a2b3c": the number orders runs, whatever the clocks say
    procs: dict[str, int]  # ranks per host, in rank order; the first host holds the hub
    master: Master
    hub: Master
    token: str  # proves to the hub that a supervisor belongs to this run
    policy: Policy
    created: float
    has_api: bool = False
    rendezvous: Optional[Master] = None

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

"""What a survey learns about a host."""

from typing import NamedTuple, Optional


class Address(NamedTuple):
    ip: str  # without a zone
    prefix: int


class Interface(NamedTuple):
    name: str  # as Gloo takes it: on Windows, the adapter's friendly name
    addresses: tuple[Address, ...]  # in the system's own order
    kind: str = "ethernet"  # or loopback, wifi, thunderbolt, infiniband, tunnel, container (docker0, virbr0, br-*)
    mtu: Optional[int] = None


class Process(NamedTuple):
    """One process, for ever: a pid alone may come to mean another."""

    pid: int
    started: str  # opaque: the boot's id and the start time


class PortHolder(NamedTuple):
    """A listener on a TCP port. The system may hide the process of another user."""

    process: Optional[Process]
    user: Optional[str]
    command: Optional[str]


class Usage(NamedTuple):
    cpu_seconds: float
    memory_bytes: int
    suspended: bool = False


class Memory(NamedTuple):
    total: int
    available: int


class Gpu(NamedTuple):
    number: int
    name: str
    memory: Memory
    uuid: str = ""
    busy_percent: Optional[float] = None


class GpuUser(NamedTuple):
    pid: int
    gpu: int
    memory_bytes: Optional[int]


class Python(NamedTuple):
    path: str
    version: str
    packages: dict[str, str]  # versions of the few that matter, by lower-case distribution name


class Port(NamedTuple):
    """A port that the job needs: held for it, or else taken by `holder`."""

    number: int
    free: bool = True
    holder: Optional[PortHolder] = None
    job: Optional[str] = None  # the live ddpctl job that has it


class Question(NamedTuple):
    """What a survey is to find out."""

    job: str
    host: str
    workdir: str
    env: dict[str, str]
    python: Optional[str] = None
    preferred: tuple[str, ...] = ()  # Pythons to try before those on the host's PATH
    needs: tuple[str, ...] = ()  # distributions that the Python should have
    script: Optional[str] = None
    command: Optional[str] = None  # its first word
    procs: Optional[int] = None
    ports: Optional[dict[str, int]] = None  # by purpose
    pinned: tuple[str, ...] = ()  # the purposes for which no other port will do
    clear: bool = False  # end a dead run's process that holds one of them
    pending: bool = False  # the environment has yet to be built, so its programs need not exist


class Claim(NamedTuple):
    granted: bool
    live: tuple[str, ...] = ()  # runs
    last_number: int = 0
    leftovers: int = 0


class Identity(NamedTuple):
    """What an agent says on arrival."""

    family: str  # linux, darwin or windows
    arch: str
    machine: str  # equal for hosts that share a loopback interface
    home: str
    library: str  # the folder that holds the shipped code
    state: str  # the folder that holds the run directories


class Survey(NamedTuple):
    identity: Identity
    workdir: str
    job_dir: str  # this job's state on this host
    interfaces: tuple[Interface, ...]
    memory: Memory
    gpus: tuple[Gpu, ...]
    python: Optional[Python]
    tool: Optional[str]  # the absolute path of a `command`'s first word
    script_found: bool
    probe_port: int
    probe_token: str
    ports: dict[str, Port]  # by purpose: master, api, ring0, ring1, ...
    searched: tuple[str, ...] = ()  # the Pythons that were tried
    pending: bool = False  # `python` and `tool` may be where a launch will put them

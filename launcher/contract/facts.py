"""What a survey learns about a host."""

from typing import Literal, NamedTuple, Optional

from launcher.contract.queue import Occupancy

Family = Literal["linux", "darwin", "windows"]
# "container" is a bridge such as docker0, virbr0 or br-*.
InterfaceKind = Literal["ethernet", "loopback", "wifi", "thunderbolt", "infiniband", "tunnel", "container"]


class Address(NamedTuple):
    ip: str  # without a zone
    prefix: int


class Interface(NamedTuple):
    name: str  # as Gloo takes it: on Windows, the adapter's friendly name
    addresses: tuple[Address, ...]  # in the system's own order
    kind: InterfaceKind = "ethernet"
    mtu: Optional[int] = None


class Process(NamedTuple):
    """Identifies a process. A pid alone does not, because the system reuses pids."""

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
    torch_build: Optional[str] = None  # "cpu", "cuda 13.0", "hip 7.2" or "xpu 20250301"; None if it is not known
    machine: str = ""  # what it runs as, such as "arm64"
    import_path: tuple[str, ...] = ()

    @property
    def has_rocm(self) -> bool:
        return (self.torch_build or "").startswith("hip")

    @property
    def cuda(self) -> Optional[str]:
        """The version of CUDA that its torch is built for."""
        kind, _, version = (self.torch_build or "").partition(" ")
        return version if kind == "cuda" else None

    @property
    def lacks_cuda(self) -> bool:
        """Whether its torch is known to be built without CUDA."""
        return self.torch_build is not None and self.cuda is None


class Port(NamedTuple):
    """A port that the job needs: held for it, or else taken by `holder`."""

    number: int
    free: bool = True
    holder: Optional[PortHolder] = None
    job: Optional[str] = None  # the live ddpctl job that has it


class Activation(NamedTuple):
    """What gives a job its variables on a host. They are not stored, since they may hold secrets."""

    line: Optional[str] = None  # the user's `activate`
    conda: Optional[str] = None  # the folder of the conda environment that the job's Python belongs to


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
    local: bool = False
    clear: bool = False  # end a dead run's process that holds one of them
    pending: bool = False  # the environment has yet to be built, so its programs need not exist
    serving: bool = False  # a model is to be placed
    activate: Optional[str] = None
    prefix: tuple[str, ...] = ()
    chooses_gpus: bool = False  # the hosts file does, so the host's own CUDA_VISIBLE_DEVICES has no say
    checkpoints: bool = False  # list those in the workdir, if the job has run here before


class Claim(NamedTuple):
    granted: bool
    live: tuple[str, ...] = ()  # runs
    last_number: int = 0
    leftovers: int = 0
    has_copy: bool = False  # the host has the version of the project that it was asked about


class Identity(NamedTuple):
    """What an agent reports about its host when it starts."""

    family: Family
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
    occupancy: Occupancy = Occupancy()
    searched: tuple[str, ...] = ()  # the Pythons that were tried
    pending: bool = False  # `python` and `tool` may be where a launch will put them
    agent_program: str = ""  # the agent's Python, as a firewall knows it
    gpu_error: Optional[str] = None  # what nvidia-smi said in place of a GPU's row
    metal_limit: Optional[int] = None  # the bytes that a Mac's GPU may use, if a model is to be placed
    amd_gpus: tuple[Memory, ...] = ()  # if a model is to be placed
    activation: Activation = Activation()
    prefix: tuple[str, ...] = ()  # with the absolute path of its first word
    passed_over: Optional[str] = None  # the first Python that the search tried in vain, and why it did not run
    python_error: Optional[str] = None  # why the Python that was given is of no use
    checkpoints: Optional[dict[str, str]] = None  # fingerprints, by name

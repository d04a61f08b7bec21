"""A hosts file, once it has been read and found valid. Durations are seconds and sizes are bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from launcher.config.kubernetes import Kubernetes
from launcher.contract.bridge import Collectives
from launcher.contract.checkpoint import Dtype, EngineName, Quantize, Speculation
from launcher.contract.plan import OnHang

LOCAL = "local"

Rendezvous = Literal["c10d", "static", "etcd", "etcd-v2"]
Runtime = Literal["builtin", "llama.cpp"]


@dataclass(frozen=True)
class Program:
    """What a rank runs: at most one of `script`, `module` and `command`, followed by `args`."""

    script: str | None = None
    module: str | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    file: str | None = None  # the script that `command` was made from, where that is not Python
    # It starts the ranks itself, as torchrun does. A "bare" one has no option that says where they meet.
    launcher: Literal["bare", "placed"] | None = None
    crlf_script: str | None = None  # a shell script of the command whose lines end as on Windows
    hides_failure: bool = False  # it pipes into tee, whose exit code takes the place of the program's

    @property
    def given(self) -> bool:
        return bool(self.script or self.module or self.command)

    @property
    def words(self) -> tuple[str, ...]:
        """The command as a user would type it."""
        what = ("-m", self.module) if self.module else (self.script or "",)
        return (*(self.command or ("python", *what)), *self.args)


@dataclass(frozen=True)
class Host:
    """One host, with `[job]` and `[defaults]` already folded into `program` and `env`."""

    name: str  # unique, whatever the letter case
    ssh: str
    program: Program = Program()
    address: str | None = None
    workdir: str | None = None
    python: str | None = None
    procs: int | None = None
    devices: tuple[int, ...] | None = None
    network: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    rdma: tuple[str, ...] = ()
    engine: EngineName | None = None
    layers: int | None = None
    llama_cpp: str | None = None  # the folder of its programs
    one_rank: bool = False  # one process uses all its GPUs
    activate: str | None = None
    prefix: tuple[str, ...] = ()

    @property
    def local(self) -> bool:
        return self.ssh == LOCAL


@dataclass(frozen=True)
class Job:
    name: str  # safe as one part of a path on every system
    program: Program = Program()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    requirements: str | None = None
    setup: tuple[str, ...] = ()
    on_exit: tuple[str, ...] = ()
    master_port: int | None = None
    stop_grace: float = 10.0
    peer_timeout: float = 60.0
    max_restarts: int = 0
    hang_after: float = 600.0
    on_hang: OnHang = "report"
    shared: tuple[str, ...] = ()  # paths in the workdir, with no closing slash
    restart_args: tuple[str, ...] = ()
    on_lost_host: Literal["fail", "wait"] = "fail"
    host_wait: float = 3600.0
    collectives: Collectives = "auto"
    bridge_port: int | None = None


@dataclass(frozen=True)
class Sync:
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    max_size: int = 10**9
    shared: tuple[str, ...] = ()  # the job's, which the sync leaves to it


@dataclass(frozen=True)
class Logs:
    max_size: int = 256 * 10**6  # per rank
    keep_runs: int = 20


@dataclass(frozen=True)
class Api:
    port: int = 8100
    health: str = "/health"
    api_key_env: str | None = None


@dataclass(frozen=True)
class Serve:
    model: str
    dtype: Dtype = "auto"
    listen: str = "127.0.0.1"
    port: int = 8100
    api_key_env: str = "DDPCTL_API_KEY"
    max_context: int | None = None
    max_batch: int = 32
    max_queue: int = 256
    name: str | None = None
    cors: tuple[str, ...] = ()
    quantize: Quantize | None = None
    adapter: str | None = None
    speculation: Speculation = "ngram"
    runtime: Runtime | None = None
    on_llama_cpp: bool = False  # by `runtime`, or else by the model
    given: frozenset[str] = frozenset()  # the keys that the file sets, since llama.cpp has other defaults


@dataclass(frozen=True)
class Torchrun:
    rendezvous: Rendezvous = "c10d"
    endpoint: str | None = None
    min_hosts: int | None = None
    conf: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    project: Path
    hosts: tuple[Host, ...]  # empty on Kubernetes
    job: Job
    path: Path | None = None  # None with -H alone
    sync: Sync = Sync()
    logs: Logs = Logs()
    api: Api | None = None  # [serve] implies it
    serve: Serve | None = None
    torchrun: Torchrun | None = None
    kubernetes: Kubernetes | None = None


@dataclass(frozen=True)
class Overrides:
    """What the command line, or a caller of the API, sets on top of the file."""

    hosts: tuple[str, ...] = ()
    python: str | None = None
    procs: int | None = None
    nodes: int | None = None
    script: str | None = None  # as typed: relative to the current folder
    args: tuple[str, ...] | None = None
    name: str | None = None
    module: str | None = None
    env: Mapping[str, str] | None = None
    devices: str | Sequence[int] | None = None
    share: tuple[str, ...] = ()  # in addition to the file's `shared`

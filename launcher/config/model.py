"""A hosts file, once it has been read and found valid. Durations are seconds and sizes are bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher.config.kubernetes import Kubernetes

LOCAL = "local"


@dataclass(frozen=True)
class Program:
    """What a rank runs: at most one of `script`, `module` and `command`, followed by `args`."""

    script: str | None = None
    module: str | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()

    @property
    def given(self) -> bool:
        return bool(self.script or self.module or self.command)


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
    engine: str | None = None
    layers: int | None = None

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
    master_port: int | None = None
    stop_grace: float = 10.0
    peer_timeout: float = 60.0
    max_restarts: int = 0
    hang_after: float = 600.0
    on_hang: str = "report"


@dataclass(frozen=True)
class Sync:
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    max_size: int = 10**9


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
    dtype: str = "auto"
    listen: str = "127.0.0.1"
    port: int = 8100
    api_key_env: str = "DDPCTL_API_KEY"
    max_context: int | None = None
    max_batch: int = 32
    max_queue: int = 256


@dataclass(frozen=True)
class Torchrun:
    rendezvous: str = "c10d"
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

"""What `top` returns. `--json` prints these records, so fields are only ever added."""

from typing import NamedTuple, Optional

from launcher.contract.queue import GpuProcess


class GpuLoad(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    percent: Optional[float]
    memory_used: int  # bytes
    memory_total: int
    job: Optional[str] = None  # that claims it
    user: Optional[str] = None  # of that job
    users: tuple[GpuProcess, ...] = ()


class HostLoad(NamedTuple):
    name: str
    cpu_percent: Optional[float] = None
    memory_used: Optional[int] = None
    memory_total: Optional[int] = None
    gpus: tuple[GpuLoad, ...] = ()
    jobs: tuple[str, ...] = ()  # that claim its GPUs or slots
    error: Optional[str] = None  # why there are no figures


class Waiting(NamedTuple):
    job: str
    user: str
    gpus: int
    hosts: tuple[str, ...]  # on which it may be placed
    since: float  # Unix time


class Top(NamedTuple):
    hosts: tuple[HostLoad, ...]
    queue: tuple[Waiting, ...]  # the next run first

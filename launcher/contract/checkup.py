"""What `doctor` learns about a host, beyond a survey."""

from typing import Literal, NamedTuple, Optional

from launcher.contract.facts import Memory


class Disk(NamedTuple):
    path: str
    free: int
    writable: bool = True


class GpuHolder(NamedTuple):
    gpu: int
    pid: int
    memory_bytes: Optional[int]
    job: Optional[str] = None  # the ddpctl job that it belongs to


class Logind(NamedTuple):
    """What systemd-logind does to this user at logout."""

    kills: bool = False
    removes_ipc: bool = False


class Torch(NamedTuple):
    """The result of importing torch and forming a group of one."""

    step: Literal["import", "init", "done"]  # the step that failed, or "done"
    error: Optional[str] = None
    version: Optional[str] = None
    cuda: Optional[str] = None  # what it was built for
    cuda_works: bool = False
    nccl: Optional[str] = None


class HostHealth(NamedTuple):
    disks: tuple[Disk, ...] = ()  # the workdir's, then the run directories' if that is another
    shm: Optional[Memory] = None
    open_files: Optional[int] = None  # the hard limit; None for no limit
    memlock: Optional[int] = None
    infiniband: bool = False
    logind: Logind = Logind()
    gpu_holders: tuple[GpuHolder, ...] = ()
    resolver_stalls: bool = False
    torch: Optional[Torch] = None  # None if the Python has none

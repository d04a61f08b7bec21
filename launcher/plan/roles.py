"""What each host is for, and what to ask it, before any fact is known."""

from collections.abc import Sequence

from launcher.config.model import Config, Host
from launcher.contract.facts import Gpu

DEFAULT_MASTER_PORT = 29501
RENDEZVOUS_PORT = 29400
ETCD_PEER_PORT = 29450
NEEDS_GPU = "DDPCTL_NEEDS_GPU"  # read by host/hook/_ddpctl/gpu.py


def workers(config: Config) -> tuple[Host, ...]:
    return tuple(host for host in config.hosts if host.procs != 0)


def rendezvous_host(config: Config) -> Host | None:
    """Where torchrun's agents meet, if ddpctl is to provide the place."""
    torchrun = config.torchrun
    if torchrun is None or torchrun.endpoint or torchrun.rendezvous == "static":
        return None
    return next((host for host in config.hosts if host.procs == 0), workers(config)[0])


def coordinator(config: Config) -> Host | None:
    """The host with no rank that has work to do. Any other such host stays out of the run, and may be switched off."""
    host = rendezvous_host(config)
    return host if host and host.procs == 0 else None


def members(config: Config) -> tuple[Host, ...]:
    """The hosts that get a supervisor. The first holds the hub."""
    host = coordinator(config)
    return (host, *workers(config)) if host else workers(config)


def uses_etcd(config: Config) -> bool:
    return config.torchrun is not None and config.torchrun.rendezvous.startswith("etcd")


def workdir(config: Config, host: Host) -> str:
    """The folder that a host's ranks run in. On a remote host, `~` and a relative path start at its home."""
    if not host.local:
        return host.workdir or f"~/ddpctl/{config.job.name}"
    given = host.workdir or "."
    return given if given.startswith("~") else str(config.project / given)


def stated_gpus(host: Host) -> int | None:
    """Count the GPUs that the hosts file gives a host. None means all that it has."""
    names = gpu_names(host)
    return None if names is None else len(names)


def gpus_of(host: Host, present: Sequence[Gpu]) -> list[Gpu]:
    """List the GPUs that a host's ranks see, in order. A name that matches none, as a MIG instance's, gives all."""
    names = gpu_names(host)
    if names is None:
        return list(present)
    found = [gpu for name in names for gpu in present if name == str(gpu.number) or gpu.uuid.startswith(name)]
    return found if len(found) == len(names) else list(present)


def needs_gpu(host: Host, present: Sequence[Gpu]) -> bool:
    """Whether a host's ranks are planned on GPUs: it was given some, or it gets one rank for each that it has."""
    if (chosen := host.env.get(NEEDS_GPU)) is not None:
        return chosen == "1"
    if host.engine == "mlx":
        return False
    stated = stated_gpus(host)
    return host.procs is None and bool(present) if stated is None else stated > 0


def gpu_names(host: Host) -> list[str] | None:
    """List the numbers or UUIDs of the GPUs that the hosts file gives a host. None means all that it has."""
    if (visible := host.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    return None if host.devices is None else list(map(str, host.devices))


def stated_procs(host: Host) -> int | None:
    """Count the ranks that the hosts file gives a host. None means one for each GPU that it has."""
    if host.procs is not None:
        return host.procs
    if host.one_rank:
        return 1
    gpus = stated_gpus(host)
    return None if gpus is None else max(gpus, 1)


def ports(config: Config, host: Host) -> tuple[dict[str, int], tuple[str, ...]]:
    """The ports that a host needs, by purpose, and the purposes that are pinned."""
    wanted: dict[str, int] = {}
    pinned: list[str] = []
    if host.name == workers(config)[0].name:
        wanted["master"] = config.job.master_port or DEFAULT_MASTER_PORT
        pinned += ["master"] if config.job.master_port else []
        if config.api:
            wanted["api"] = config.api.port
            pinned.append("api")
    if config.job.bridge_port:
        wanted["bridge"] = config.job.bridge_port
        pinned.append("bridge")
    meeting = rendezvous_host(config)
    if meeting and host.name == meeting.name:
        wanted["rendezvous"] = RENDEZVOUS_PORT
        if uses_etcd(config):
            wanted["etcd_peer"] = ETCD_PEER_PORT
    return wanted, tuple(pinned)

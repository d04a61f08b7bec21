"""What each host is for, and what to ask it, before any fact is known."""

from collections.abc import Sequence

from launcher.config.model import Config, Host
from launcher.contract.facts import Gpu

DEFAULT_MASTER_PORT = 29501
RENDEZVOUS_PORT = 29400
ETCD_PEER_PORT = 29450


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
    """On a remote host, `~` and a relative path start at its home."""
    if not host.local:
        return host.workdir or f"~/ddpctl/{config.job.name}"
    given = host.workdir or "."
    return given if given.startswith("~") else str(config.project / given)


def stated_gpus(host: Host) -> int | None:
    """How many the hosts file gives it. None where it gets all that it has."""
    names = _gpu_names(host)
    return None if names is None else len(names)


def gpus_of(host: Host, present: Sequence[Gpu]) -> list[Gpu]:
    """Those that its ranks see, in their order. All of them where a name tells us nothing, as a MIG instance's does."""
    names = _gpu_names(host)
    if names is None:
        return list(present)
    found = [gpu for name in names for gpu in present if name == str(gpu.number) or gpu.uuid.startswith(name)]
    return found if len(found) == len(names) else list(present)


def _gpu_names(host: Host) -> list[str] | None:
    if (visible := host.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    return None if host.devices is None else list(map(str, host.devices))


def stated_procs(host: Host) -> int | None:
    """None where the number of GPUs decides."""
    if host.procs is not None:
        return host.procs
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
    meeting = rendezvous_host(config)
    if meeting and host.name == meeting.name:
        wanted["rendezvous"] = RENDEZVOUS_PORT
        if uses_etcd(config):
            wanted["etcd_peer"] = ETCD_PEER_PORT
    return wanted, tuple(pinned)

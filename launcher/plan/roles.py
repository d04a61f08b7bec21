"""What each host is for, and what to ask it, before any fact is known."""

from launcher.config.model import Config, Host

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
    if (visible := host.env.get("CUDA_VISIBLE_DEVICES")) is not None:
        return sum(name.strip() not in ("", "-1") for name in visible.split(","))
    return None if host.devices is None else len(host.devices)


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

"""torchrun, and the rendezvous that its agents meet at, as planned processes."""

import math
from collections.abc import Mapping
from typing import cast

from launcher.config.model import Rendezvous, Torchrun
from launcher.contract.facts import Survey
from launcher.contract.plan import HostPlan, Plan, ProcessPlan, RunPlan
from launcher.contract.status import Endpoint
from launcher.contract.variables import for_torchrun
from launcher.plan.network import Link

MAX_JOINERS = 64
# torchrun counts a host that leaves as a failure, so an elastic job cannot do without restarts.
ELASTIC_RESTARTS = 3
JOIN_TIMEOUT = 900
READ_TIMEOUT = 120
LAST_CALL = 5


def parse_endpoint(text: str) -> Endpoint:
    address, _, port = text.rpartition(":")
    return Endpoint(address.strip("[]"), int(port))


def shipped(survey: Survey, module: str, *args: str, bare: bool = False) -> tuple[str, ...]:
    """The command that runs one of ddpctl's own modules with the job's Python."""
    assert survey.python
    return (survey.python.path, *(("-I", "-S") if bare else ()), f"{survey.identity.library}/run.py", module, *args)


def agent(
    settings: Torchrun, run: RunPlan, name: str, survey: Survey, link: Link, env: Mapping[str, str], run_dir: str
) -> ProcessPlan:
    assert survey.python
    hosts = [host for host, procs in run.procs.items() if procs]
    elastic = settings.min_hosts is not None
    options = {
        "nnodes": f"{settings.min_hosts}:{len(hosts) + MAX_JOINERS}" if elastic else len(hosts),
        "nproc-per-node": run.procs[name],
        "max-restarts": run.policy.max_restarts if elastic else 0,
        "rdzv-backend": settings.rendezvous,
        "rdzv-endpoint": run.rendezvous or run.master,
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in _conf(settings, run, name).items()),
        # Without this it publishes its hostname, which peers may not be able to resolve.
        "local-addr": link.address,
        "log-dir": f"{run_dir}/torchrun",
    }
    if settings.rendezvous == "static":
        options["node-rank"] = hosts.index(name)
    argv = (
        *(survey.python.path, "-m", "torch.distributed.run"),
        *(f"--{option}={value}" for option, value in options.items()),
        *("--no-python", *shipped(survey, "launcher.host.programs.standin", bare=True)),
    )
    # A rendezvous that has been closed cannot be used again, so each attempt has its own.
    per_attempt = {"PET_RDZV_ID": f"{run.job}-{run.run}-"}
    return ProcessPlan("torchrun", argv, {**env, **for_torchrun(run.policy)}, "torchrun", per_attempt)


def service(port: int, survey: Survey, link: Link, etcd: str | None, run_dir: str) -> ProcessPlan:
    """Neither kind has authentication, so it listens on the cluster's address only."""
    where = Endpoint(_own_address(survey, link), port)
    if etcd is None:
        argv = shipped(survey, "launcher.host.programs.store", where.address, str(port))
    else:
        peers = f"http://127.0.0.1:{survey.ports['etcd_peer'].number}"
        argv = (
            *shipped(survey, "launcher.host.programs.etcd", f"{run_dir}/etcd", etcd, bare=True),
            *("--name=ddpctl", "--enable-v2=true", "--logger=zap", "--log-level=error"),
            *(f"--listen-client-urls=http://{where}", f"--advertise-client-urls=http://{Endpoint(link.address, port)}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=ddpctl={peers}",
        )
    return ProcessPlan("rendezvous", argv, {"PYTHONUNBUFFERED": "1"}, "service", ready=where)


def process_of(host: HostPlan, role: str) -> ProcessPlan:
    return next(process for process in host.processes if process.role == role)


def settings_for_a_newcomer(live: Plan) -> Torchrun:
    """What a live run was started with, whatever the hosts file says by now."""
    options = dict(word.split("=", 1) for word in process_of(live.host, "torchrun").argv if word.startswith("--rdzv-"))
    conf = dict(pair.split("=", 1) for pair in options["--rdzv-conf"].split(","))
    conf.pop("is_host", None)
    backend = cast(Rendezvous, options["--rdzv-backend"])
    return Torchrun(backend, options["--rdzv-endpoint"], live.run.policy.min_hosts, conf)


def _own_address(survey: Survey, link: Link) -> str:
    """An `address` that is forwarded to a host is not one that it can listen on."""
    own = [ip for interface in survey.interfaces if interface.name == link.interface for ip, _ in interface.addresses]
    return link.address if link.address in own or link.address.startswith("127.") or not own else own[0]


def _conf(settings: Torchrun, run: RunPlan, name: str) -> dict[str, object]:
    if settings.rendezvous in ("static", "etcd"):
        conf: dict[str, object] = {"timeout": JOIN_TIMEOUT}
    else:
        # torchrun dies when a read times out, so it must outlast any cut that the job is meant to survive.
        read_timeout = max(READ_TIMEOUT, math.ceil(2 * run.policy.peer_timeout))
        # These two ignore `timeout`, which is the name that users know.
        conf = {"join_timeout": settings.conf.get("timeout", JOIN_TIMEOUT), "read_timeout": read_timeout}
    if settings.rendezvous == "c10d":
        # torchrun would decide by resolving the endpoint and its own hostname, and get it wrong.
        conf["is_host"] = int(name == run.hub_host and not settings.endpoint)
    if settings.min_hosts is not None:
        conf["last_call_timeout"] = LAST_CALL
    return {**conf, **settings.conf}

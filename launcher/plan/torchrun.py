"""torchrun, and the rendezvous that its agents meet at, as planned processes."""

from collections.abc import Mapping

from launcher.config.model import Torchrun
from launcher.contract.facts import Survey
from launcher.contract.plan import ProcessPlan, RunPlan
from launcher.contract.status import Master

MAX_JOINERS = 64
# torchrun counts a host that leaves as a failure, so an elastic job cannot do without restarts.
ELASTIC_RESTARTS = 3


def parse_endpoint(text: str, rendezvous: str) -> Master:
    address, colon, port = text.rpartition(":")
    if colon and port.isdigit() and (":" not in address or address.endswith("]")):
        return Master(address.strip("[]"), int(port))
    return Master(text.strip("[]"), 2379 if rendezvous.startswith("etcd") else 29400)


def shipped(survey: Survey, module: str, *args: str, bare: bool = False) -> tuple[str, ...]:
    """The command that runs one of ddpctl's own modules with the job's Python."""
    assert survey.python
    return (survey.python.path, *(("-I", "-S") if bare else ()), f"{survey.identity.library}/run.py", module, *args)


def agent(
    settings: Torchrun, run: RunPlan, name: str, survey: Survey, address: str, group_rank: int, env: Mapping[str, str]
) -> ProcessPlan:
    assert survey.python
    hosts = sum(map(bool, run.procs.values()))
    elastic = settings.min_hosts is not None
    options = {
        "nnodes": f"{settings.min_hosts}:{hosts + MAX_JOINERS}" if elastic else str(hosts),
        "nproc-per-node": str(run.procs[name]),
        "max-restarts": str(run.policy.max_restarts if elastic else 0),
        "rdzv-backend": settings.rendezvous,
        "rdzv-endpoint": str(run.rendezvous or run.master),
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in _conf(settings, run, name).items()),
        # Without this it publishes its hostname, which peers may not be able to resolve.
        "local-addr": address,
    }
    if settings.rendezvous == "static":
        options["node-rank"] = str(group_rank)
    argv = (
        *(survey.python.path, "-m", "torch.distributed.run"),
        *(f"--{option}={value}" for option, value in options.items()),
        *("--no-python", *shipped(survey, "launcher.host.standin", bare=True)),
    )
    # OMP_NUM_THREADS only spares the log torchrun's banner: ranks get their own environment.
    own = {**env, "OMP_NUM_THREADS": "1"}
    return ProcessPlan("torchrun", argv, own, "torchrun", {"PET_RDZV_ID": f"{run.job}-{run.run}-"})


def service(where: Master, survey: Survey, etcd: str | None, run_dir: str) -> ProcessPlan:
    if etcd is None:
        argv = shipped(survey, "launcher.host.programs.store", where.address, str(where.port))
        return ProcessPlan("rendezvous", argv, {"PYTHONUNBUFFERED": "1"}, "service", ready=where)
    clients, peers = f"http://{where}", f"http://127.0.0.1:{survey.ports['etcd_peer'].number}"
    argv = (
        *(etcd, "--name=ddpctl", "--enable-v2=true", "--logger=zap", "--log-level=error"),
        *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=ddpctl={peers}"),
    )
    return ProcessPlan("rendezvous", argv, {}, "service", {"ETCD_DATA_DIR": f"{run_dir}/etcd-"}, where)


def _conf(settings: Torchrun, run: RunPlan, name: str) -> dict[str, str]:
    conf = {"timeout": "900", "join_timeout": "900"}
    if settings.rendezvous == "c10d":
        # torchrun would decide by resolving the endpoint and its own hostname, and get it wrong.
        conf["is_host"] = "1" if name == run.hub_host and not settings.endpoint else "0"
        conf["read_timeout"] = "120"
    if settings.min_hosts is not None:
        conf.update(last_call_timeout="5", keep_alive_interval="3")
    return {**conf, **settings.conf}

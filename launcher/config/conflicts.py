"""Settings that are valid alone and not together."""

from collections.abc import Iterator, Sequence

from launcher.config.hosts import Entry
from launcher.config.model import Api, Config
from launcher.config.schema import Table
from launcher.config.source import Key
from launcher.contract import sharing

Conflict = tuple[Key, str, str]  # where, the cause and the remedy

PROGRAM_KEYS = ("script", "module", "command")

_IN_THE_IMAGE = "install it in the image"
_NOT_ON_KUBERNETES = {
    ("logs",): "remove it: the kubelet keeps and rotates a pod's logs",
    ("job", "requirements"): _IN_THE_IMAGE,
    ("job", "setup"): _IN_THE_IMAGE,
    ("defaults", "activate"): "set the variables in the image, or in `env`",
    ("defaults", "prefix"): "put its words at the start of `command` in [job]",
    ("defaults", "devices"): "set `gpus` in [kubernetes]",
    ("defaults", "rdma"): "ask for RDMA devices with `resources` in [kubernetes]",
    ("defaults", "engine"): "remove it: pods use torch",
    ("defaults", "layers"): "remove it: pods get equal shares",
    ("defaults", "llama_cpp"): "remove it: pods use the built-in server",
    ("api", "api_key_env"): "remove it: requests go through the API server, which drops their Authorization header",
    ("torchrun", "endpoint"): "remove it: pod 0 is the rendezvous",
    ("torchrun", "min_hosts"): "remove it: an Indexed Job has a fixed size",
}


def in_file(tables: dict[str, Table], entries: Sequence[Entry]) -> Iterator[Conflict]:
    """What is wrong with the file, whatever the command line says."""
    job, serving = tables.get("job", {}), "serve" in tables
    scopes = [(("job",), job), (("defaults",), tables.get("defaults", {})), *((e.key, e.table) for e in entries)]
    for key, table in scopes:
        given = [name for name in PROGRAM_KEYS if name in table]
        if len(given) > 1:
            yield (*key, given[1]), f"{given[0]} and {given[1]} are both set", "keep one of the two"
        for name in (*given, "args") if serving else ():
            if name in table:
                yield (*key, name), f"{name} is set, but [serve] runs its own program", f"remove {name} or [serve]"
        for name in () if serving or "kubernetes" in tables else ("engine", "layers", "llama_cpp"):
            if name in table:
                yield (*key, name), f"{name} has a meaning only with [serve]", "remove it, or add [serve]"
        for name in job.get("secrets", ()):
            if name in table.get("env", {}):
                yield (*key, "env", name), f"{name} is both in env and in secrets", "remove it from env"
    for other, reason in (("api", "[serve] brings its own API"), ("torchrun", "[serve] starts its ranks directly")):
        if serving and other in tables:
            yield (other,), f"[{other}] is set, but {reason}", f"remove [{other}]"
    yield from _with_the_bridge(tables)
    if job.get("on_hang") == "restart" and not job.get("max_restarts"):
        yield ("job", "on_hang"), 'on_hang is "restart", but max_restarts is 0', "raise max_restarts"
    yield from _in_restarts(tables)
    if "kubernetes" in tables:
        if entries:
            yield (
                ("kubernetes",),
                "both hosts and [kubernetes] are set",
                "keep one, or use two files and choose with -c",
            )
        yield from _on_kubernetes(tables)


def in_job(config: Config, entries: Sequence[Entry]) -> Iterator[Conflict]:
    """What is wrong once the defaults and the command line are folded in."""
    workers = [host for host in config.hosts if host.procs != 0]
    ranks = sum(worker.procs or 1 for worker in workers) if any(worker.rdma for worker in workers) else 0
    for host, entry in zip(config.hosts, entries, strict=True):
        if host.devices and (host.procs or 0) > len(host.devices):
            cause = f"procs is {host.procs}, but devices lists only {len(host.devices)}"
            yield place_of(entry, "devices"), cause, "lower procs, or list more devices"
        if host.devices is not None and "CUDA_VISIBLE_DEVICES" in host.env:
            yield place_of(entry, "devices"), "devices and CUDA_VISIBLE_DEVICES are both set", "keep only devices"
        if host.prefix and (config.job.requirements or (config.serve and not host.python)):
            cause = "ddpctl would build a venv outside the container that prefix starts"
            yield place_of(entry, "prefix"), cause, "install the packages in the container, and set `python`"
        if host.procs != 0 and len(host.rdma) != ranks:
            cause = f"rdma lists {len(host.rdma)} devices for {ranks} ranks"
            yield (
                place_of(entry, "rdma") if host.rdma else entry.key,
                cause,
                'give one device for each rank, and "" for the rank itself',
            )
    if entries and not workers:
        yield place_of(entries[-1], "procs"), "every host has procs = 0, so no rank would run", "give one host a rank"
    if config.api and config.api.port == config.job.master_port:
        yield ("job", "master_port"), f"master_port and the API both use port {config.api.port}", "change one of them"
    if config.job.collectives == "bridge" and any(host.program.launcher for host in workers):
        cause = "the bridge does not work with a command that starts the ranks itself, as torchrun does"
        yield ("job", "collectives"), cause, "run the training script itself, or remove collectives"
    yield from _in_shared(config)
    if torchrun := config.torchrun:
        if torchrun.rendezvous == "static" and torchrun.min_hosts:
            yield ("torchrun", "min_hosts"), "a static rendezvous has a fixed size", 'set rendezvous = "c10d"'
        elif torchrun.min_hosts and workers and torchrun.min_hosts > len(workers):
            cause = f"min_hosts is {torchrun.min_hosts}, but the job has ranks on only {len(workers)}"
            yield ("torchrun", "min_hosts"), cause, "lower min_hosts, or add hosts"
        if torchrun.rendezvous == "static" and torchrun.endpoint:
            yield ("torchrun", "endpoint"), "a static rendezvous is always on rank 0's host", "remove endpoint"
    if (cluster := config.kubernetes) and 0 < cluster.gpus < cluster.ranks_per_node:
        cause = f"procs is {cluster.procs}, but gpus is only {cluster.gpus}"
        yield ("kubernetes", "gpus"), cause, "lower procs, or raise gpus"


def _in_shared(config: Config) -> Iterator[Conflict]:
    key, paths = ("job", "shared"), config.job.shared
    if not paths:
        return
    if config.torchrun and config.torchrun.min_hosts:
        cause = "shared is set, but torchrun restarts an elastic job without waiting for files"
        yield key, cause, 'replace min_hosts with on_lost_host = "wait", or have rank 0 broadcast what it loads'
    if (config.kubernetes.nodes if config.kubernetes else len(config.hosts)) > sharing.MAX_HOSTS:
        yield key, f"shared works for at most {sharing.MAX_HOSTS} hosts", "keep checkpoints on a disk that they share"
    for script in {config.job.program.script, *(host.program.script for host in config.hosts)}:
        if script and sharing.is_under(script, paths):
            yield key, f"{script} is in a shared path, which the sync leaves out", "share only what the job writes"


def _in_restarts(tables: dict[str, Table]) -> Iterator[Conflict]:
    job, is_elastic = tables.get("job", {}), "min_hosts" in tables.get("torchrun", {})
    waits = job.get("on_lost_host") == "wait"
    if waits and is_elastic:
        cause = 'on_lost_host is "wait", but an elastic job goes on without a lost host'
        yield ("job", "on_lost_host"), cause, "remove on_lost_host or min_hosts"
    elif waits and not job.get("max_restarts"):
        yield ("job", "on_lost_host"), 'on_lost_host is "wait", but max_restarts is 0', "raise max_restarts"
    if "host_wait" in job and not waits:
        yield ("job", "host_wait"), "host_wait is set, but no host is waited for", 'add on_lost_host = "wait"'
    if job.get("on_lost_host") == "fail" and "kubernetes" in tables:
        cause = 'on_lost_host is "fail", but Kubernetes replaces a lost pod'
        yield ("job", "on_lost_host"), cause, "remove it; with max_restarts = 0 a lost pod ends the run"
    if job.get("restart_args") and "serve" in tables:
        yield ("job", "restart_args"), "restart_args is set, but [serve] runs its own program", "remove restart_args"
    elif job.get("restart_args") and is_elastic:
        cause = "restart_args is set, but the hosts of an elastic job count restarts separately"
        yield ("job", "restart_args"), cause, "have the script resume whenever it finds a checkpoint"


def _with_the_bridge(tables: dict[str, Table]) -> Iterator[Conflict]:
    job = tables.get("job", {})
    port, mode = job.get("bridge_port"), job.get("collectives")
    if name := "collectives" if mode == "bridge" else "bridge_port" if port else None:
        for other in ("serve", "torchrun", "kubernetes"):
            if other in tables:
                yield ("job", name), f"the bridge does not work with [{other}]", f"remove {name} or [{other}]"
    if port and mode == "native":
        yield ("job", "bridge_port"), 'bridge_port is set, but collectives is "native"', "remove one of them"
    if port and port in (job.get("master_port"), tables["api"].get("port", Api.port) if "api" in tables else None):
        yield ("job", "bridge_port"), f"port {port} is also the master's or the API's", "change one of them"


def place_of(entry: Entry, name: str) -> Key:
    return (*entry.key, name) if name in entry.table else ("defaults", name)


def _on_kubernetes(tables: dict[str, Table]) -> Iterator[Conflict]:
    for key, remedy in _NOT_ON_KUBERNETES.items():
        if key[0] in tables and (len(key) == 1 or key[1] in tables[key[0]]):
            yield key, f"{key[1] if key[1:] else f'[{key[0]}]'} does not apply on Kubernetes", remedy
    defaults, cluster = tables.get("defaults", {}), tables["kubernetes"]
    if defaults.get("procs") == 0:
        yield ("defaults", "procs"), "procs = 0 does not apply on Kubernetes", "remove it: every pod takes ranks"
    if "/" in defaults.get("network", ""):
        yield ("defaults", "network"), "a subnet as network does not apply on Kubernetes", "name the pods' interface"
    if not defaults.get("workdir", "/").startswith("/"):
        yield ("defaults", "workdir"), "workdir must be an absolute path on Kubernetes", 'for example: "/workspace"'
    if defaults.get("python", "").startswith("~"):
        yield ("defaults", "python"), "python cannot start with ~ on Kubernetes", "give its path in the image"
    if tables.get("job", {}).get("script", "").startswith("~"):
        yield ("job", "script"), "script cannot start with ~ on Kubernetes", "give its path in the image"
    if tables.get("torchrun", {}).get("rendezvous", "static") != "static":
        cause = "only the static rendezvous applies on Kubernetes"
        yield ("torchrun", "rendezvous"), cause, "remove it: a pod's index is its node rank"
    resource = cluster.get("gpu_resource", "nvidia.com/gpu")
    if any(resource in amounts for amounts in cluster.get("resources", {}).values()):
        yield ("kubernetes", "resources"), f"resources asks for {resource}", "set `gpus` instead"
    if "restartPolicy" in cluster.get("pod", {}):
        yield ("kubernetes", "pod", "restartPolicy"), "pods must restart together", "set max_restarts in [job] instead"
    for name in ("hostname", "subdomain"):
        if name in cluster.get("pod", {}):
            yield ("kubernetes", "pod", name), f"with another {name}, the pods cannot find pod 0", "remove it"

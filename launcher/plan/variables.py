"""The environment variables of a rank."""

import json
import re
from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract.facts import Survey
from launcher.contract.plan import RunPlan
from launcher.plan.network import Link
from launcher.plan.roles import stated_gpus

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
RING_FILE, RDMA_FILE = "mlx-hosts.json", "mlx-rdma.json"


def for_host(host: Host, survey: Survey, link: Link | None) -> dict[str, str]:
    """What every process of the job gets on this host. The hosts file has the last word."""
    env = {"PYTHONUNBUFFERED": "1"}
    if link:
        env.update(for_interface(link.interface))
    if host.devices is not None:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, host.devices))
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # so that the numbers are nvidia-smi's
    if _has_only_a_cpu(host, survey):
        # Without this, Accelerate forms no group on CPUs, and each rank silently trains a model of its own.
        env["ACCELERATE_USE_CPU"] = "true"
    if survey.identity.family == "windows":
        env.update(USE_LIBUV="0", PYTHONUTF8="1")
    env.update(host.env)
    return {name: value for name, value in env.items() if name not in left_unset(host)}


def for_interface(name: str) -> dict[str, str]:
    # Gloo advertises whatever the hostname resolves to, which is 127.0.1.1 on Debian.
    # NCCL takes a name without "=" for a prefix, so eth1 would match eth10 too.
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}


def _has_only_a_cpu(host: Host, survey: Survey) -> bool:
    if (stated := stated_gpus(host)) is not None:
        return stated == 0
    # A Mac has MPS, and a build such as 2.13.0+rocm7.1 has GPUs that nvidia-smi does not show.
    torch = survey.python.packages.get("torch", "") if survey.python else ""
    cpu_or_cuda = re.fullmatch(r"\d[^+]*(\+cpu|\+cu\d+)?", torch) is not None
    return cpu_or_cuda and not survey.gpus and survey.identity.family != "darwin"


def left_unset(host: Host) -> tuple[str, ...]:
    unwanted = tuple(name for name in INTERFACE_VARIABLES if host.env.get(name) == "")
    return ("TORCHELASTIC_USE_AGENT_STORE", "MLX_HOSTFILE", "MLX_IBV_DEVICES", *unwanted)


def defaults(procs: int) -> dict[str, str]:
    """`procs` counts the ranks on the machine, which would otherwise each take all of its cores."""
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONFAULTHANDLER": "1"}
    return {**env, "OMP_NUM_THREADS": "1"} if procs > 1 else env


def for_rank(
    run: RunPlan, rank: int, local_rank: int, group_rank: int, local_size: int, run_dir: str
) -> dict[str, str]:
    """What torchrun gives a worker."""
    world = sum(run.procs.values())
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": group_rank,
        "ROLE_RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_WORLD_SIZE": sum(map(bool, run.procs.values())),
        "ROLE_WORLD_SIZE": world,
        "MASTER_PORT": run.master.port,
        "TORCHELASTIC_MAX_RESTARTS": run.policy.max_restarts,
    }
    return {
        **{name: str(number) for name, number in numbers.items()},
        "MASTER_ADDR": run.master.address,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": run.run,
        "TORCHELASTIC_ERROR_FILE": f"{run_dir}/error-{rank}.json",
    }


def mlx_files(
    hosts: Sequence[Host], surveys: Mapping[str, Survey], run: RunPlan, network: Mapping[str, Link]
) -> dict[str, str]:
    """The file that MLX's backend reads. The ring knows only IPv4."""
    if any(host.rdma for host in hosts):
        ranks = run.ranks()
        matrix = [_rdma_row(host, rank) for host in hosts for rank in ranks[host.name]]
        return {RDMA_FILE: json.dumps(matrix)}
    if any(":" in network[host.name].address for host in hosts):
        return {}
    ring = [
        [f"{network[host.name].address}:{surveys[host.name].ports[f'ring{index}'].number}"]
        for host in hosts
        for index in range(run.procs[host.name])
    ]
    return {RING_FILE: json.dumps(ring)} if len(ring) > 1 else {}


def _rdma_row(host: Host, rank: int) -> list[list[str] | str | None]:
    """Toward each rank: a device, a list where there are several links, or null."""
    links = [[] if peer == rank or not given else given.split(",") for peer, given in enumerate(host.rdma)]
    return [devices if len(devices) > 1 else next(iter(devices), None) for devices in links]


def for_mlx(rank: int, files: Mapping[str, str], run_dir: str, coordinator: str) -> dict[str, str]:
    env = {"MLX_RANK": str(rank)} if files else {}
    if RING_FILE in files:
        env["MLX_HOSTFILE"] = f"{run_dir}/{RING_FILE}"
    if RDMA_FILE in files:
        env.update(MLX_IBV_DEVICES=f"{run_dir}/{RDMA_FILE}", MLX_JACCL_COORDINATOR=coordinator)
    return env

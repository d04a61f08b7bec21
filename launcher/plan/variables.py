"""The environment variables of a rank."""

import json
import re
from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract.facts import Survey
from launcher.contract.plan import RunPlan
from launcher.plan.network import Link
from launcher.plan.roles import NEEDS_GPU, needs_gpu, stated_gpus
from launcher.serve.options import HOST_NAME, LINK_ADDRESS, LINK_PORT

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
RING_FILE, RDMA_FILE = "mlx-hosts.json", "mlx-rdma.json"


def for_host(host: Host, survey: Survey, link: Link | None) -> dict[str, str]:
    """What every process of the job gets on this host. The hosts file has the last word."""
    env = {"PYTHONUNBUFFERED": "1"}
    if link:
        env.update(for_interface(link.interface))
        if address := gloo_address(survey, link):
            env["DDPCTL_GLOO_ADDRESS"] = f"{address} {link.interface}"  # read by host/hook/_ddpctl/gloo.py
        if needs_gpu(host, survey.gpus):
            env[NEEDS_GPU] = "1"
    if host.devices is not None:
        no_gpu = "-1" if survey.identity.family == "windows" else ""  # Windows takes an empty variable for none
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, host.devices)) or no_gpu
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


def gloo_address(survey: Survey, link: Link) -> str | None:
    """The address that Gloo must be made to listen on, or None where the interface's name leads it there."""
    own = [ip for each in survey.interfaces if each.name == link.interface for ip, _ in each.addresses]
    usable = [ip for ip in own if not ip.startswith("fe80:")]
    if survey.identity.family == "linux":  # where Gloo passes over link-local addresses
        return link.address if link.address in usable[1:] else None
    # An address that is not the host's own is forwarded to it, and cannot be bound.
    return link.address if link.address in own else min(usable, key=lambda ip: ":" in ip, default=None)


def for_stage(host: str, link: Link, port: int) -> dict[str, str]:
    """Tells a stage of the server where it listens."""
    return {HOST_NAME: host, LINK_ADDRESS: link.address, LINK_PORT: str(port)}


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

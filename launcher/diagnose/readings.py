"""What `doctor` and `init` measured, as the data that `--json` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from launcher.contract import wording
from launcher.contract.checkup import HostHealth
from launcher.contract.errors import Finding
from launcher.contract.records import to_data
from launcher.contract.status import Measurement
from launcher.diagnose.checks import nccl_of
from launcher.plan.launch import procs_of
from launcher.plan.network import Network, Path, Site


def of_site(site: Site) -> dict[str, Any]:
    survey, python = site.survey, site.survey.python
    return {
        "name": site.name,
        "system": survey.identity.family,
        "arch": survey.identity.arch,
        "python": python and {"path": python.path, "version": python.version or None},
        "torch": python and python.packages.get("torch"),
        "nccl": nccl_of(site),
        "gpus": to_data(survey.gpus),
        "memory_bytes": survey.memory.total,
        "ranks": procs_of(site.host, survey),
    }


def of_hosts(
    sites: Sequence[Site],
    healths: Mapping[str, HostHealth],
    clocks: Mapping[str, tuple[float, float]],
    findings: Sequence[Finding],
) -> Measurement:
    rows = [{**of_site(site), **_of_health(healths[site.name]), "clock": clocks[site.name][0]} for site in sites]
    named = {name for finding in findings if finding.severity == "error" for name in finding.hosts}
    faulty = [site.name for site in sites if site.name in named]
    ranks = f"{wording.counted(sum(row['ranks'] for row in rows), 'rank')} on {wording.counted(len(rows), 'host')}"
    return Measurement("hosts", not faulty, f"errors on {wording.host_list(faulty)}" if faulty else ranks, rows)


def of_network(network: Network | None, paths: Sequence[Path], findings: Sequence[Finding]) -> Iterator[Measurement]:
    if network is None:
        yield Measurement("network", False, "none joins all the hosts")
    else:
        names = " / ".join(dict.fromkeys(link.interface for link in network.values()))
        links = {name: {"address": link.address, "interface": link.interface} for name, link in network.items()}
        addresses = list(dict.fromkeys(link.address for link in network.values()))
        yield Measurement("network", True, f"{names}: {wording.some(addresses)}", links)
    if paths:
        rows = [
            {
                "from": path.source,
                "to": path.target,
                "ok": path.reach is not None,
                "round_trip": path.reach and path.reach.round_trip,
                # Without a network only small transfers were made, which tell nothing of the rate.
                "bytes_per_second": path.reach.bytes_per_second if path.reach and network else None,
            }
            for path in paths
        ]
        working = [path for path in paths if path.reach]
        detail = f"{len(working)} of {wording.counted(len(paths), 'ordered pair')}"
        yield Measurement("paths", all(finding.severity != "error" for finding in findings), detail, rows)


def _of_health(health: HostHealth) -> dict[str, Any]:
    torch = health.torch
    return {
        "disk_free_bytes": health.disks[0].free,
        "shm_bytes": health.shm and health.shm.total,
        "open_files": health.open_files,
        "memlock_bytes": health.memlock,
        "gpu_holders": to_data(health.gpu_holders),
        "cuda": torch and torch.cuda,
        **({"nccl": torch.nccl} if torch and torch.nccl else {}),
    }

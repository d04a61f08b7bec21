"""Copying data to hosts, and between them, on links that all have one rate."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from launcher.contract.wording import size as show
from scripts.benchmark.rig import DDPCTL, HERE, Row, Timing, cluster_of, timed, versus
from tests.support.cluster import LabCluster


def push(rounds: int, size: int = 10**9, rate: str = "200mbit") -> Iterator[Row]:
    """The links set the pace, so each contender runs once, however many `rounds` are asked for."""
    with cluster_of(8) as cluster:
        project = cluster.project({"hosts.toml": cluster.hosts_file(), "tiny": "x"})
        _fill(project / "data", size)
        _fill(project / "tenth", size // 10)
        timed(cluster, project, [DDPCTL, "push", "tiny"])  # installs the host code
        _limit_links(cluster, rate)
        ours = [DDPCTL, "push", "--to", "~/copy"]
        tenth, tenth_on_hosts = _with_hosts_memory(cluster, partial(_cold, cluster, project, [*ours, "tenth"]))
        timings = {"one host": _cold(cluster, project, [*ours, "-H", "node1", "data"])}
        timings["ddpctl"], on_hosts = _with_hosts_memory(cluster, partial(_cold, cluster, project, [*ours, "data"]))
        work = f"Push of {show(size)} to 8 hosts at {rate}"
        yield versus(work, timings, "one host")
        for where, small, large in (
            ("the controller", tenth.memory, timings["ddpctl"].memory),
            ("a host", tenth_on_hosts, on_hosts),
        ):
            compared = f"{show(size // 10)}: {show(small)}"
            yield f"Push of {show(size)}: memory on {where}", show(large), compared, f"{large / small:.2f}"
        resent = _after_one_byte(cluster, project, [*ours, "data"])
        yield "Push after one byte has changed", show(resent), f"the file: {show(size)}", f"{resent / size:.4f}"
        timings["rsync"] = _cold(cluster, project, *(["rsync", "-a", "data", f"{h}:copy/"] for h in cluster.hosts))
        yield versus(work, timings, "rsync")


def background(rounds: int) -> Iterator[Row]:
    with cluster_of(2) as cluster:
        hosts = cluster.hosts_file('env = { OMP_NUM_THREADS = "1" }')
        project = cluster.project({"job.py": (HERE / "share_job.py").read_text(), "hosts.toml": hosts})
        _limit_links(cluster, "1gbit")
        result = cluster.ddpctl(
            "run", "--share", "ckpt", "job.py", rounds, cwd=project, check=True, timeout=300 * rounds
        )
    found = json.loads(result.stdout.partition("] rounds ")[2].splitlines()[0])
    seconds = statistics.median(during["seconds"] for during, _ in found)
    for work, key, scale, unit in (
        (f"A DDP step while 100 MB are copied, in {seconds:.0f} s", "step", 1000, "ms"),
        ("The same, for each second that the rank computes", "per CPU", 1, "s"),
    ):
        during, around = (statistics.median(each[key] for each in side) * scale for side in zip(*found, strict=True))
        ratio = statistics.median(during[key] / around[key] for during, around in found)
        yield work, f"{during:.3g} {unit}", f"before and after: {around:.3g} {unit}", f"{ratio:.2f}"


def _after_one_byte(cluster: LabCluster, project: Path, command: list[str]) -> int:
    """Returns the bytes that leave the controller's interface, SSH and TCP included."""

    def sent() -> int:
        return int(cluster.run("cat", "/sys/class/net/eth0/statistics/tx_bytes", check=True).stdout)

    with (project / "data").open("r+b") as file:
        byte = file.read(1)
        file.seek(0)
        file.write(bytes([byte[0] ^ 1]))
    before = sent()
    timed(cluster, project, command)
    assert filecmp.cmp(project / "data", cluster.home(cluster.hosts[-1]) / "copy/data", shallow=False)
    return sent() - before


def _with_hosts_memory(cluster: LabCluster, work: Callable[[], Timing]) -> tuple[Timing, int]:
    """Also returns the peak memory of the largest process on any host."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(work)
        while not wait([timing], 0.5).done:
            for process in (each for host in cluster.hosts for each in cluster.processes(host)):
                with contextlib.suppress(OSError, IndexError):
                    kilobytes = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
                    peak = max(peak, int(kilobytes) * 1024)
    return timing.result(), peak


def _fill(path: Path, size: int) -> None:
    with path.open("wb") as file:
        for _ in range(size // 10**6):
            file.write(os.urandom(10**6))


def _limit_links(cluster: LabCluster, rate: str) -> None:
    limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 256k latency 100ms"
    subprocess.run(cluster.command(*limit.split()), check=True)
    for host in cluster.hosts:
        subprocess.run(cluster.command_on(host, *limit.split(), root=True), check=True)


def _cold(cluster: LabCluster, project: Path, *commands: list[str]) -> Timing:
    for home in map(cluster.home, cluster.hosts):
        shutil.rmtree(home / "copy", ignore_errors=True)
    os.sync()  # or the last contender's writing would count against this one
    return timed(cluster, project, *commands)

"""Clusters to measure on, and interleaved timing."""

import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import LabCluster

HERE = Path(__file__).parent
DDPCTL = str(Path(sys.executable).with_name("ddpctl"))

Row = tuple[str, str, str, str]


class Timing(NamedTuple):
    seconds: float
    memory: float  # the peak, in bytes


@contextlib.contextmanager
def cluster_of(hosts: int) -> Iterator[LabCluster]:
    """Makes lab hosts with one user name and names that resolve, which the peers need."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = LabCluster(Path(folder), hosts, same_user=True, resolvable=True)
        try:
            yield cluster
        finally:
            cluster.down()


def timed(cluster: LabCluster, project: Path, *commands: Sequence[str], open_files: int = 0) -> Timing:
    """Times commands that run in parallel. Their output is left in `output_of(project)`."""
    order = json.dumps([commands, str(output_of(project)), open_files])
    result = cluster.run(sys.executable, "-S", HERE / "stopwatch.py", order, cwd=project, check=True, timeout=600)
    return Timing(*json.loads(result.stdout))


def output_of(project: Path) -> Path:
    return project.parent / "output"


def interleaved(contenders: Mapping[str, Callable[[], Timing]], rounds: int) -> dict[str, Timing]:
    """Returns median timings. Each round has another order, and a first one that warms the caches is not counted."""
    names = list(contenders)
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            timings[name].append(contenders[name]())
    return {name: Timing(*map(statistics.median, zip(*found[1:], strict=True))) for name, found in timings.items()}


def versus(work: str, timings: Mapping[str, Timing], peer: str) -> Row:
    own, other = timings["ddpctl"].seconds, timings[peer].seconds
    return work, f"{own:.2f} s", f"{peer}: {other:.2f} s", f"{own / other:.2f}"


def cpu_seconds(pid: int) -> float:
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9

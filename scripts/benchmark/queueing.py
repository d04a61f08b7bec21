"""The queue: how soon a freed GPU is taken, what a sweep adds to its trials, and what waiting costs."""

import contextlib
import itertools
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.benchmark.rig import DDPCTL, Row, cluster_of, cpu_seconds, interleaved, timed, versus
from tests.support.cluster import LabCluster
from tests.support.gpus import add_gpus, hosts_file

TRIALS = WAITING = 100
IDLE_SECONDS = 20
# All hosts have one kernel, and so one monotonic clock.
STAMPS = """
    import sys, time
    began = time.monotonic()
    time.sleep(1)
    with open("/tmp/stamps", "a") as stamps:
        print(sys.argv[1], began, time.monotonic(), file=stamps)
"""
SUBMIT = """
import sys
from launcher import Cluster
for number in range(int(sys.argv[1])):
    with Cluster(script="job.py", args=[number], name=f"run{number}") as cluster:
        assert cluster.start(gpus=int(sys.argv[2]), wait=True).state == "queued"
"""


def handover(rounds: int) -> Iterator[Row]:
    """Queues runs that each need all GPUs, behind a process that ddpctl did not start."""
    with cluster_of(2) as cluster:
        project, runs = _project(add_gpus(cluster)), 2 * rounds + 1
        with _stranger(cluster):
            cluster.run(sys.executable, "-c", SUBMIT, runs, 4, cwd=project, check=True)
            freed = time.monotonic()
        cluster.ddpctl("wait", "--name", f"run{runs - 1}", cwd=project, check=True)
        rows = [
            line.split() for host in cluster.hosts for line in cluster.on(host, "cat /tmp/stamps").stdout.splitlines()
        ]
    ranks = [[(float(began), float(ended)) for name, began, ended in rows if name == str(run)] for run in range(runs)]
    lasts = [tuple(map(max, zip(*stamps, strict=True))) for stamps in ranks]
    gaps = [began - ended for (_, ended), (began, _) in itertools.pairwise(lasts)]
    work = "From a run's end until all 4 ranks of the next have started, 2 hosts"
    yield work, f"{statistics.median(gaps):.2f} s, at most {max(gaps):.2f} s", "", ""
    yield "The same, from the end of another program on a GPU", f"{lasts[0][0] - freed:.2f} s", "", ""


def sweep(rounds: int) -> Iterator[Row]:
    """Each host runs one trial at a time."""
    with cluster_of(4) as cluster:
        project = cluster.project({"hosts.toml": cluster.hosts_file('[job]\ncommand = ["true", "{n}"]')})
        values, ddpctl = [str(number) for number in range(TRIALS)], shlex.quote(DDPCTL)
        commands = {
            "ddpctl": ["sh", "-c", f"{ddpctl} sweep --set n={','.join(values)} && {ddpctl} wait"],
            "GNU parallel": ["parallel", "-S", ",".join(f"1/{host}" for host in cluster.hosts), "true", ":::", *values],
        }
        timings = interleaved({name: partial(timed, cluster, project, each) for name, each in commands.items()}, rounds)
    yield versus(f"Sweep of {TRIALS} trivial trials, 4 hosts", timings, "GNU parallel")


def waiting(rounds: int) -> Iterator[Row]:
    """Measures the first of two hosts, which also has every run's placer. Pages that processes share count once."""
    with cluster_of(2) as cluster, _stranger(add_gpus(cluster)):
        cluster.run(sys.executable, "-c", SUBMIT, WAITING, 4, cwd=_project(cluster), check=True, timeout=900)
        pids = [process.pid for process in cluster.processes(1) if "host.supervisor" in process.command]
        assert len(pids) == WAITING
        before = sum(map(cpu_seconds, pids))
        time.sleep(IDLE_SECONDS)
        busy = (sum(map(cpu_seconds, pids)) - before) / IDLE_SECONDS
        texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
        memory = sum(int(re.findall(r"^Pss:\s+(\d+)", text, re.MULTILINE)[0]) for text in texts) * 1024
        cluster.down()  # or the runs would start when the stranger ends
    yield f"{WAITING} queued runs: CPU of a host", f"{busy:.1%} of a core", "", ""
    yield f"{WAITING} queued runs: memory of a host", f"{memory / 1e6:.0f} MB", "", ""


def _project(cluster: LabCluster) -> Path:
    return cluster.project({"hosts.toml": hosts_file(cluster), "job.py": STAMPS})


@contextlib.contextmanager
def _stranger(cluster: LabCluster) -> Iterator[None]:
    """Keeps a process on a GPU of the first host."""
    command = cluster.command_on(1, "sh", "-c", ": > /tmp/gpus/0.$$; echo; exec cat")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        yield

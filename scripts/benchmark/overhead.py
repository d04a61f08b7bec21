"""What ddpctl costs when it has little to do."""

import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.benchmark.rig import DDPCTL, Row, cluster_of, cpu_seconds, interleaved, timed, versus
from tests.support.jobs import STAY

IDLE_SECONDS = 20
FABRIC = "import sys, fabric; fabric.ThreadingGroup(*sys.argv[1:]).run('true', in_stream=False)"


def supervisor(rounds: int) -> Iterator[Row]:
    with cluster_of(4) as cluster:
        project = cluster.project({"job.py": STAY, "hosts.toml": cluster.hosts_file()})
        cluster.ddpctl("start", "job.py", cwd=project, check=True)
        pids = [p.pid for host in cluster.hosts for p in cluster.processes(host) if "host.supervisor" in p.command]
        before = [cpu_seconds(pid) for pid in pids]
        time.sleep(IDLE_SECONDS)
        busy = max(cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)) / IDLE_SECONDS
        memory = (
            max(int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) for pid in pids) * 1024
        )
    yield "Supervisor with the hub: peak memory", f"{memory / 1e6:.1f} MB", "", ""
    yield "Supervisor with the hub: idle CPU", f"{busy:.2%} of a core", "", ""


def help_text(rounds: int) -> Iterator[Row]:
    with cluster_of(1) as cluster:
        project = cluster.project({})
        commands = {"ddpctl": [DDPCTL, "--help"], "import fabric": [sys.executable, "-c", "import fabric"]}
        timings = interleaved(
            {name: partial(timed, cluster, project, each) for name, each in commands.items()}, 3 * rounds
        )
    yield versus("`ddpctl --help`", timings, "import fabric")


def status(rounds: int) -> Iterator[Row]:
    with cluster_of(4) as cluster:
        project = cluster.project({"job.py": STAY, "hosts.toml": cluster.hosts_file()})
        cluster.ddpctl("start", "job.py", cwd=project, check=True)
        commands = {"ddpctl": [DDPCTL, "status"], "Fabric `true`": [sys.executable, "-c", FABRIC, *cluster.hosts]}
        timings = interleaved(
            {name: partial(timed, cluster, project, each) for name, each in commands.items()}, 3 * rounds
        )
    yield versus("`status` of a live job, 4 hosts", timings, "Fabric `true`")

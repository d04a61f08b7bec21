"""The time of a whole `run`."""

import itertools
import shlex
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.benchmark.rig import DDPCTL, HERE, Row, cluster_of, interleaved, timed, versus
from tests.support.cluster import LabCluster
from tests.support.jobs import TRAIN
from tests.support.setups import ALL_REDUCE

ROUND_TRIP = 0.05
JOB = '[job]\nscript = "train.py"\nargs = ["--steps", 10]\nenv = { OMP_NUM_THREADS = "1" }'
TRIVIAL = '[job]\ncommand = ["true"]'


def small_job(rounds: int) -> Iterator[Row]:
    """Times two torch jobs. DDP imports torch's compiler, which takes nearly as long as torch; the other does not."""
    for (name, script), count in itertools.product((("DDP job", TRAIN), ("All-reduce", ALL_REDUCE)), (2, 4)):
        with cluster_of(count) as cluster:
            project = cluster.project({"train.py": script, "hosts.toml": cluster.hosts_file(JOB)})
            # ddpctl goes first, and so puts the code where the peers find it.
            commands = {"ddpctl": [[DDPCTL, "run"]], **_by_hand(cluster, project)}
            timings = interleaved(
                {who: partial(timed, cluster, project, *each) for who, each in commands.items()}, rounds
            )
        for peer in ("bare ssh", "torchrun", "mpirun"):
            yield versus(f"{name}, {count} hosts", timings, peer)


def many_hosts(rounds: int) -> Iterator[Row]:
    with cluster_of(64) as cluster:
        project = cluster.project({"hosts.toml": cluster.hosts_file(TRIVIAL)})
        commands = {
            "ddpctl": [DDPCTL, "run"],
            "pdsh": ["pdsh", "-S", "-R", "ssh", "-f", "64", "-t", "120", "-w", ",".join(cluster.hosts), "true"],
            "mpirun": [*_mpirun(cluster), "true"],
        }
        timings = interleaved({name: partial(timed, cluster, project, each) for name, each in commands.items()}, rounds)
    yield from (versus("Trivial job, 64 hosts", timings, peer) for peer in ("pdsh", "mpirun"))


def growth(rounds: int) -> Iterator[Row]:
    with cluster_of(200) as cluster:
        projects = {
            str(n): cluster.project({"hosts.toml": cluster.hosts_file(TRIVIAL, cluster.hosts[:n])}) for n in (20, 200)
        }
        run = {name: partial(timed, cluster, each, [DDPCTL, "run"], open_files=256) for name, each in projects.items()}
        few, many = interleaved(run, rounds).values()
    for what, index, show in (("time", 0, "{:.2f} s".format), ("memory", 1, lambda size: f"{size / 1e6:.0f} MB")):
        ratio = many[index] / few[index]
        work = f"200 hosts, 256 open files: {what}"
        yield work, show(many[index]), f"20 hosts: {show(few[index])}", f"{ratio:.2f}"


def slow_link(rounds: int) -> Iterator[Row]:
    """Counts round trips as the time that a delay adds. The job is trivial, so that torch's noise does not hide it."""
    with cluster_of(2) as cluster:
        relays, commands = [], {}
        try:
            for label, delay, first_port in (("near", 0.0, 2200), ("far", ROUND_TRIP, 2300)):
                names = [f"{label}{number}" for number in (1, 2)]
                relays.append(_relay(cluster, names, delay, first_port))
                project = cluster.project({"hosts.toml": cluster.hosts_file(TRIVIAL, names)})
                commands[f"ddpctl {label}"] = partial(timed, cluster, project, [DDPCTL, "run"])
                commands[f"ssh {label}"] = partial(timed, cluster, project, *(["ssh", name, "true"] for name in names))
            timings = interleaved(commands, 2 * rounds)
        finally:
            for relay in relays:
                relay.kill()
                relay.communicate()
    own, bare = (
        (timings[f"{who} far"].seconds - timings[f"{who} near"].seconds) / ROUND_TRIP for who in ("ddpctl", "ssh")
    )
    yield "Round trips of a `run`, 50 ms each", f"{own:.1f}", f"bare ssh: {bare:.1f}", f"{own / bare:.2f}"


def _by_hand(cluster: LabCluster, project: Path) -> dict[str, list[list[str]]]:
    count, master = len(cluster.hosts), cluster.address(1)
    enter = f"cd ddpctl/{project.name} && OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=eth0"
    group = f"WORLD_SIZE={count} MASTER_ADDR={master} MASTER_PORT=29600"
    python, script = shlex.quote(cluster.python), "train.py --steps 10"
    torchrun = f"{python} -m torch.distributed.run --nnodes {count} --master-addr {master} --master-port 29600"
    hosts = list(enumerate(cluster.hosts))
    return {
        "bare ssh": [["ssh", host, f"{enter} {group} RANK={rank} {python} {script}"] for rank, host in hosts],
        "torchrun": [["ssh", host, f"{enter} {torchrun} --node-rank {rank} {script}"] for rank, host in hosts],
        "mpirun": [[*_mpirun(cluster), "sh", "-c", f"{enter} {group} RANK=$OMPI_COMM_WORLD_RANK {python} {script}"]],
    }


def _mpirun(cluster: LabCluster) -> list[str]:
    return [
        *("mpirun", "--allow-run-as-root", "--bind-to", "none", "--wdir", "/home/ml"),
        *("--mca", "oob_tcp_if_include", "eth0", "--mca", "plm_rsh_no_tree_spawn", "1", "--mca", "routed", "direct"),
        *("-H", ",".join(cluster.hosts), "-n", str(len(cluster.hosts))),
    ]


def _relay(cluster: LabCluster, names: list[str], delay: float, first_port: int) -> "subprocess.Popen[bytes]":
    routes = {first_port + index: cluster.address(index + 1) for index in range(len(names))}
    with (cluster.controller_home / ".ssh/config").open("a") as config:
        for name, (port, address) in zip(names, routes.items(), strict=True):
            config.write(f"Host {name}\n HostName 127.0.0.1\n Port {port}\n User ml\n HostKeyAlias {address}\n")
    words = [f"{port}={address}" for port, address in routes.items()]
    relay = subprocess.Popen(cluster.command(sys.executable, HERE / "relay.py", delay, *words), stdout=subprocess.PIPE)
    assert relay.stdout and relay.stdout.readline()
    return relay

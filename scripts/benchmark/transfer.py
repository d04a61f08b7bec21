"""Moving logs and code."""

import random
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from scripts.benchmark.rig import DDPCTL, Row, Timing, cluster_of, interleaved, output_of, timed, versus
from tests.support.cluster import LabCluster

TEXT = "loss 0.1234 lr 0.001 tokens/s 123456 grad norm 1.2345"
CHATTER = f"import sys\nfor number in range(int(sys.argv[1])): print(f'step {{number}} {TEXT}')"

# There is no verb that only syncs. This is what `run` does up to the end of its sync, from a new interpreter.
SYNC = """
import gc, os
gc.set_threshold(100_000)
from launcher.config.load import load
from launcher.config.model import Overrides
from launcher.contract.events import ignore
from launcher.ops.launch import project
from launcher.ops.backends.ssh import SshBackend
backend = SshBackend(load(None, Overrides()), ignore, None)
backend.connect()
context = backend.context("sync")
project.send(context, context.config.hosts, project.gather(context.config, context.config.hosts, syncing=True))
os._exit(0)
"""


def log_lines(rounds: int) -> Iterator[Row]:
    with cluster_of(4) as cluster:
        project = cluster.project({"job.py": CHATTER, "hosts.toml": cluster.hosts_file()})

        def ours(lines: int) -> Timing:
            timing = timed(cluster, project, [DDPCTL, "run", "job.py", str(lines)])
            _check_lines(output_of(project), cluster.hosts, lines)
            return timing

        # Unbuffered, as ddpctl's ranks are: live logs need it.
        remote = [cluster.python, "-u", f"ddpctl/{project.name}/job.py", "200000"]
        pdsh = partial(timed, cluster, project, ["pdsh", "-S", "-R", "ssh", "-w", ",".join(cluster.hosts), *remote])
        timings = interleaved({"ddpctl": partial(ours, 200_000), "pdsh": pdsh}, rounds)
        few, many = ours(1_000_000).memory, ours(3_000_000).memory  # both long enough to fill the buffers
    yield versus("800,000 log lines, none lost or torn", timings, "pdsh")
    compared = f"4,000,000 lines: {few / 1e6:.0f} MB"
    yield "12,000,000 lines: memory", f"{many / 1e6:.0f} MB", compared, f"{many / few:.2f}"


def sync(rounds: int) -> Iterator[Row]:
    for count, size in ((2_000, 10_000), (20_000, 2_000)):
        chance = random.Random(count)
        files = {f"src/{number // 50}/{number}.py": chance.randbytes(size // 2).hex() for number in range(count)}
        with cluster_of(4) as cluster:
            project = cluster.project({**files, "hosts.toml": cluster.hosts_file('[job]\ncommand = ["true"]')})
            commands = {
                "ddpctl": [[sys.executable, "-c", SYNC]],
                "rsync": [["rsync", "-a", "--delete", "./", f"{host}:rsync/"] for host in cluster.hosts],
            }
            cold = interleaved(
                {name: partial(_cold, cluster, project, name, each) for name, each in commands.items()}, rounds
            )
            same = interleaved(
                {name: partial(timed, cluster, project, *each) for name, each in commands.items()}, rounds
            )
        for state, timings in (("cold", cold), ("unchanged", same)):
            yield versus(f"Sync of {count:,} files ({count * size // 10**6} MB) to 4 hosts, {state}", timings, "rsync")


def _cold(cluster: LabCluster, project: Path, folder: str, commands: list[list[str]]) -> Timing:
    # Moved aside, not deleted: ext4 is slow to make files just after it has deleted as many.
    for home in map(cluster.home, cluster.hosts):
        if (home / folder).exists():
            (home / folder).rename(home / f"old-{random.getrandbits(64)}")
    shutil.rmtree(cluster.controller_home / ".ddpctl/cache", ignore_errors=True)
    return timed(cluster, project, *commands)


def _check_lines(output: Path, hosts: list[str], count: int) -> None:
    due = {f"[{host}:{rank}]": 0 for rank, host in enumerate(hosts)}
    with output.open() as lines:
        for line in lines:
            tag, _, text = line.partition(" ")
            assert text == f"step {due[tag]} {TEXT}\n", f"lost or torn: {line!r}"
            due[tag] += 1
    assert set(due.values()) == {count}, f"lines are missing: {due}"

"""Jobs for the tests of torchrun mode."""

import json
import re

from tests.support.waiting import wait_until

ALL_REDUCE = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    print(f"sum {total.item()} over {os.environ['GLOO_SOCKET_IFNAME']} at {os.environ['MASTER_ADDR']}")
    dist.destroy_process_group()
"""
# Importing torch in every rank would double the time of the tests that are about torchrun itself.
SAY_RANK = """
    import os
    print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
"""
SAY_RANK_AND_WAIT = SAY_RANK + "    import time; time.sleep(600)\n"


def project(cluster, hosts, script, rest="", job="", python=None, files=None):
    """`hosts` is {name: the lines of its table}. `job` continues [job], and `rest` follows it."""
    tables = "".join(f"[hosts.{name}]\n{table}\n" for name, table in hosts.items())
    defaults = f"[defaults]\npython = {json.dumps(python or cluster.python)}\nenv = {{ OMP_NUM_THREADS = 1 }}\n"
    text = f'{tables}{defaults}[job]\nscript = "job.py"\n{job}\n{rest}\n'
    return cluster.project({"job.py": script, "hosts.toml": text, **(files or {})})


def said(result, pattern=""):
    """The ranks' lines that start with `pattern`, as sorted (host, rank, text)."""
    found = re.findall(rf"^\[([\w-]+):(\d+)\] ({pattern}.*)$", result.stdout, re.MULTILINE)
    return sorted((host, int(rank), text) for host, rank, text in found)


def status(cluster, folder, *options):
    return cluster.ddpctl("status", "--json", *options, cwd=folder).json()


def start(cluster, folder, ranks, *words):
    """Launch, and return once that many ranks have said `rank`. It spares the 10 s that `start` gives quiet ranks."""
    with cluster.popen("run", *words, cwd=folder) as run:
        lines, count = [], 0
        while count < ranks and (line := run.stdout.readline()):
            lines.append(line)
            if re.match(r"\[[\w-]+:\d+\] rank ", line):
                count += 1
        run.kill()
        assert count == ranks, "".join(lines) + run.stderr.read()


def wait_for_state(cluster, folder, state):
    def reached():
        now = status(cluster, folder)
        return now if now["state"] == state else None

    return wait_until(reached, f"the job to be {state}", 120, 0.5)


def assert_nothing_left(cluster):
    wait_until(lambda: not [p for host in cluster.hosts for p in cluster.processes(host)], "empty hosts", 15)

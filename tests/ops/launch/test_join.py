"""Elastic jobs: hosts that are lost, come back, or are new."""

import re

import pytest

from tests.support.lab import CHECKOUT
from tests.support.needs import need_module, need_program
from tests.support.torchrun import (
    SAY_RANK,
    SAY_RANK_AND_WAIT,
    assert_nothing_left,
    project,
    said,
    start,
    status,
    wait_for_state,
)
from tests.support.waiting import wait_until

need_module("torch")
# Sooner than the defaults, but with room for a loaded machine.
QUICK = "conf = { last_call_timeout = 2, keep_alive_interval = 1, keep_alive_max_attempt = 6 }"
ELASTIC = f"[torchrun]\nmin_hosts = 1\n{QUICK}"
TWO = {"node1": "", "node2": ""}
# It connects to the master's port, which is what `join` waits for.
DIAL_AND_WAIT = """
    import os, socket, sys, time
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    server = os.environ["RANK"] == "0" and socket.create_server(master)
    while (line := socket.socket()).connect_ex(master):
        time.sleep(0.1)
    print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"], *sys.argv[1:], os.environ.get("TOKEN", "")[:3])
    time.sleep(600)
"""


@pytest.fixture
def stopping(cluster):
    folders = []
    yield lambda folder: folders.append(folder) or folder
    for folder in folders:
        cluster.ddpctl("stop", cwd=folder)


def wait_for_line(cluster, folder, pattern, *options):
    def found():
        return re.search(pattern, cluster.ddpctl("logs", *options, cwd=folder).stdout, re.DOTALL)

    return wait_until(found, pattern, 150, 1)


def places(now):
    return sorted((rank["host"], rank["state"]) for rank in now["ranks"])


def assert_refused(result, *texts, code=3):
    assert result.returncode == code and all(text in result.stderr for text in texts), result
    assert "Traceback" not in result.stderr


def test_training_goes_on_without_a_host_that_falls_silent_and_then_takes_it_back(cluster, stopping):
    example = (CHECKOUT / "scripts/elastic/train.py").read_text()
    folder = stopping(project(cluster, TWO, example, ELASTIC, job='peer_timeout = "4s"'))
    cluster.ddpctl("start", cwd=folder, check=True)
    wait_for_line(cluster, folder, r"step \d+ on 2 ranks")

    cluster.lab.cut(2)
    try:
        alone = wait_for_line(cluster, folder, r"on 2 ranks.*rank 0 of 1 goes on from step (\d+)", "-H", "node1")
        wait_for_line(cluster, folder, r"on 2 ranks.*on 1 ranks", "-H", "node1")
    finally:
        cluster.lab.heal(2)
    wait_until(lambda: not cluster.processes("node2"), "the lost host to end its ranks")
    without = status(cluster, folder)
    assert (without["state"], places(without)) == ("running", [("node1", "running")])
    assert "`ddpctl join node2`" in " ".join(without["notes"])

    cluster.ddpctl("join", "node2", cwd=folder, check=True)
    back = wait_for_line(cluster, folder, r"on 1 ranks.*\[node2:1\] rank 1 of 2 goes on from step (\d+)")
    assert 0 < int(alone[1]) < int(back[1])
    assert places(status(cluster, folder)) == [("node1", "running"), ("node2", "running")]


def test_a_new_host_joins_with_the_runs_arguments_and_secrets_and_ends_with_the_job(cluster, stopping, monkeypatch):
    monkeypatch.setenv("TOKEN", "abcdefgh")
    folder = stopping(project(cluster, {"node1": ""}, DIAL_AND_WAIT, ELASTIC, job='secrets = ["TOKEN"]'))
    start(cluster, folder, 1, "job.py", "--lr", "a b")
    assert_refused(cluster.ddpctl("join", "node1", cwd=folder), "node1: it is already in")
    assert_refused(cluster.ddpctl("join", "node[2-3]", cwd=folder), "one at a time", code=2)

    result = cluster.ddpctl("join", "node3", cwd=folder, check=True)
    assert said(result) == [("node3", 1, "rank 1 of 2 --lr a b abc")]
    assert 'add "node3" to the hosts in hosts.toml' in result.stderr
    assert_refused(cluster.ddpctl("join", "node3", cwd=folder), "node3: it is already in")
    assert places(status(cluster, folder, "-H", "node1,node3")) == [("node1", "running"), ("node3", "running")]

    cluster.ddpctl("stop", cwd=folder, check=True)
    assert_nothing_left(cluster)


def test_an_attached_wait_takes_a_rebooted_host_back(cluster, stopping):
    folder = stopping(project(cluster, TWO, DIAL_AND_WAIT, ELASTIC))
    cluster.ddpctl("start", cwd=folder, check=True)
    wait_for_line(cluster, folder, "rank 1 of 2")
    cluster.lab.reboot(2)
    wait_for_line(cluster, folder, r"of 2.*rank 0 of 1")

    with cluster.popen("wait", cwd=folder) as waiting:
        try:
            wait_for_line(cluster, folder, r"of 2.*rank 0 of 1.*\[node2:1\] rank 1 of 2")
        finally:
            waiting.kill()


def test_with_a_coordinator_even_the_first_host_may_reboot_until_too_few_are_left(cluster, stopping):
    need_module("etcd")
    need_program("etcd")
    folder = project(cluster, {"node3": "procs = 0", **TWO}, DIAL_AND_WAIT, f'{ELASTIC}\nrendezvous = "etcd-v2"')
    cluster.ddpctl("start", cwd=stopping(folder), check=True)
    wait_for_line(cluster, folder, "rank 1 of 2")

    cluster.lab.reboot(1)
    wait_for_line(cluster, folder, r"of 2.*\[node2:0\] rank 0 of 1")
    assert said(cluster.ddpctl("join", "node1", cwd=folder, check=True)) == [("node1", 0, "rank 0 of 2 ")]

    cluster.lab.reboot(1)
    cluster.lab.reboot(2)
    cause = wait_for_state(cluster, folder, "failed")["cause"]
    assert cause["kind"] == "lost" and cause["host"] in TWO
    assert_nothing_left(cluster)


def test_torchrun_alone_restarts_a_failing_rank_and_then_the_rank_is_the_cause(cluster):
    script = """
        import os
        print("restart", os.environ["TORCHELASTIC_RESTART_COUNT"])
        raise ValueError("batch has 0 rows")
    """
    folder = project(cluster, {"node1": ""}, script, ELASTIC, job="max_restarts = 1")
    result = cluster.ddpctl("run", "--json", cwd=folder)

    now = status(cluster, folder)
    assert result.returncode == 1
    assert [text for *_, text in said(cluster.ddpctl("logs", cwd=folder), "restart")] == ["restart 0", "restart 1"]
    assert (now["attempt"], now["cause"]["rank"], now["cause"]["summary"]) == (0, 0, "ValueError: batch has 0 rows")


def test_a_job_that_finishes_before_a_slow_host_gets_in_does_not_wait_for_it(cluster):
    slow = f'#!/bin/sh\n[ "$2" != torch.distributed.run ] || sleep 600\nexec {cluster.python} "$@"\n'
    cluster.on("node2", "cat > slow-python && chmod +x slow-python", input=slow)
    folder = project(cluster, {"node1": "", "node2": 'python = "~/slow-python"'}, SAY_RANK, ELASTIC)

    result = cluster.ddpctl("run", cwd=folder, check=True)

    assert said(result) == [("node1", 0, "rank 0 of 1")]
    assert status(cluster, folder)["state"] == "succeeded"
    assert_nothing_left(cluster)


def test_only_a_running_elastic_job_can_be_joined(cluster, stopping):
    folder = stopping(project(cluster, TWO, SAY_RANK_AND_WAIT))
    assert_refused(cluster.ddpctl("join", "node3", cwd=folder), "is not running", "ddpctl start")
    start(cluster, folder, 2)
    assert_refused(cluster.ddpctl("join", "node3", cwd=folder), "is not elastic", "min_hosts")
    assert status(cluster, folder)["state"] == "running"

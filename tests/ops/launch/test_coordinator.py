"""A host with `procs = 0`, which provides the rendezvous and takes no rank."""

import pytest

from tests.support.needs import need_module, need_program
from tests.support.torchrun import (
    ALL_REDUCE,
    SAY_RANK,
    SAY_RANK_AND_WAIT,
    assert_nothing_left,
    project,
    said,
    start,
    status,
    wait_for_state,
)

need_module("torch")
REMOTE = {"node3": "procs = 0", "node1": "", "node2": ""}
CONTROLLER = {"desk": 'ssh = "local"\nprocs = 0', "node1": "", "node2": ""}


def settings(rendezvous):
    if rendezvous != "c10d":
        need_module("etcd")
        need_program("etcd")
    return f'[torchrun]\nrendezvous = "{rendezvous}"'


def listeners(result):
    return {line.split()[3] for line in result.stdout.splitlines()}


def test_the_controller_holds_a_c10d_store_for_a_group_that_it_is_not_in(cluster):
    folder = project(cluster, CONTROLLER, ALL_REDUCE, settings("c10d"))
    result = cluster.ddpctl("run", cwd=folder, check=True)

    assert [line[:2] for line in said(result, f"sum 3 .* at {cluster.address('node1')}$")] == [
        ("node1", 0),
        ("node2", 1),
    ]
    assert "[desk:rendezvous] c10d store on " in result.stdout


@pytest.mark.parametrize(("hosts", "rendezvous"), [(REMOTE, "c10d"), (CONTROLLER, "etcd")], ids=["c10d", "etcd"])
def test_the_rendezvous_listens_on_the_clusters_address_only_until_stop(cluster, hosts, rendezvous):
    address = cluster.lab.lan(3 if hosts is REMOTE else 0)

    def listening():
        return listeners(cluster.on("node3", "ss -Hltn") if hosts is REMOTE else cluster.run("ss", "-Hltn"))

    before = listening()
    folder = project(cluster, hosts, SAY_RANK_AND_WAIT, settings(rendezvous))
    start(cluster, folder, 2)
    try:
        opened, now = listening() - before, status(cluster, folder)
    finally:
        cluster.ddpctl("stop", cwd=folder, check=True)

    assert f"{address}:29400" in opened
    assert {where.rpartition(":")[0] for where in opened} <= {address, "127.0.0.1"}
    assert [(host["name"], host["state"]) for host in now["hosts"]] == [(name, "running") for name in hosts]
    assert [rank["host"] for rank in now["ranks"]] == ["node1", "node2"]
    assert listening() == before
    assert_nothing_left(cluster)


@pytest.mark.parametrize(("rendezvous", "mark"), [("c10d", "programs.store"), ("etcd-v2", "--data-dir")])
def test_a_rendezvous_that_dies_fails_the_job_and_is_named(cluster, rendezvous, mark):
    folder = project(cluster, {"node3": "procs = 0", "node1": ""}, SAY_RANK_AND_WAIT, settings(rendezvous))
    start(cluster, folder, 1)
    (service,) = [process for process in cluster.processes("node3") if mark in process.command]
    service.kill()

    cause = wait_for_state(cluster, folder, "failed")["cause"]
    assert (cause["host"], cause["rank"]) == ("node3", None)
    assert "rendezvous on node3 was killed by SIGKILL" in cause["headline"]
    assert_nothing_left(cluster)


@pytest.mark.parametrize("hosts", [REMOTE, CONTROLLER], ids=["remote", "controller"])
def test_a_direct_launch_needs_nothing_of_the_coordinator(cluster, hosts):
    coordinator = next(iter(hosts))
    folder = project(cluster, {**hosts, coordinator: f'{hosts[coordinator]}\npython = "/absent/python"'}, SAY_RANK)
    result = cluster.ddpctl("run", cwd=folder, check=True)

    assert said(result) == [("node1", 0, "rank 0 of 2"), ("node2", 1, "rank 1 of 2")]
    assert status(cluster, folder)["master"]["address"] == cluster.address("node1")
    assert not (cluster.home("node3") / "ddpctl" / folder.name).exists()

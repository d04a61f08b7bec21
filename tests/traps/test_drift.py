"""Hosts that differ from each other, and the order of ranks."""

import pytest

from tests.support import nvidia
from tests.support.clocks import shift_clock
from tests.support.needs import TOOLS, need_program
from tests.support.setups import at_login, doctor, finding, measured, plain_project, seen


def test_ranks_follow_the_order_of_the_file_and_not_that_of_names_or_addresses(cluster):
    ranks = seen(cluster.ddpctl("run", cwd=plain_project(cluster, hosts='hosts = ["node3", "node1", "node2"]')))
    assert [ranks[host]["env"]["RANK"] for host in ("node3", "node1", "node2")] == ["0", "1", "2"]
    assert ranks["node1"]["env"]["MASTER_ADDR"] == cluster.address(3)


@pytest.fixture(scope="module")
def drifted(make_cluster):
    """Hosts whose torch and NCCL are the metadata that an installer leaves, which is what ddpctl reads."""
    cluster = make_cluster(3)
    smi = nvidia.program([nvidia.card(0)])
    for number, (torch, nccl) in enumerate([("2.13.0+cu130", "2.28.9"), ("2.13.0", "2.28.9"), ("2.12.1", "2.27.5")], 1):
        packages = f"torch-{torch}.dist-info nvidia_nccl_cu13-{nccl}.dist-info"
        cluster.on(
            number, f"mkdir site bin; (cd site; mkdir {packages}); cat > bin/nvidia-smi; chmod +x bin/*", input=smi
        )
        at_login(cluster, number, "export PYTHONPATH=~/site PATH=~/bin:$PATH")
    return cluster


def test_another_version_of_torch_or_nccl_is_named_by_doctor_and_at_launch(drifted):
    project = plain_project(drifted, script="import torch")
    report, said = doctor(drifted, project), drifted.ddpctl("plan", cwd=project, check=True).stderr
    for message in ("torch is 2.12.1 here, but 2.13.0 on node1, node2", "NCCL is 2.27.5 here, but 2.28.9 on node1"):
        assert finding(report, message)["hosts"] == ["node3"]
        assert f"warning: node3: {message}" in said
    assert finding(report, "`import torch` fails: ModuleNotFoundError")["hosts"] == drifted.hosts
    assert measured(report, "all-reduce (gloo)") is None


def test_another_version_of_python_is_named(cluster):
    other = need_program("python3.9", TOOLS / "pythons/3.9/bin")
    report = doctor(cluster, plain_project(cluster, hosts=f'[hosts.node1]\n[hosts.node2]\npython = "{other}"'))
    assert finding(report, "Python is 3.9 here, but 3.")["hosts"] == ["node2"]


def test_a_clock_that_is_wrong_is_named(make_cluster):
    cluster = make_cluster(2, shell="/bin/bash")
    shift_clock(cluster, 1, -3 * 3600)
    report = doctor(cluster, plain_project(cluster))
    assert finding(report, "its clock is 3h00m behind the others")["hosts"] == ["node1"]

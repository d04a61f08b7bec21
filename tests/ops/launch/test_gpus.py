"""What ranks get on hosts with NVIDIA GPUs. There is no GPU: nvidia-smi is a stand-in."""

import sys

import pytest

from tests.support import nvidia
from tests.support.jobs import REPORT, reports
from tests.support.needs import need_module
from tests.support.setups import at_login, plain_project

NVIDIA_SMI = nvidia.program([nvidia.card(number) for number in range(3)])
WITH_TORCH = f'[hosts.node1]\npython = "{sys.executable}"'


@pytest.fixture(scope="module")
def cluster(make_cluster):
    """Two hosts with three GPUs each."""
    cluster = make_cluster(2)
    assert cluster.lab
    for host in cluster.hosts:
        cluster.on(host, "mkdir bin; cat > bin/nvidia-smi; chmod +x bin/nvidia-smi", input=NVIDIA_SMI)
        at_login(cluster, host, "PATH=~/bin:$PATH")
    return cluster


def test_each_gpu_or_each_of_the_devices_gets_a_rank_with_nccls_variables(cluster):
    folder = plain_project(cluster, script=REPORT, hosts="[hosts.node1]\n[hosts.node2]\ndevices = [2, 0]")
    ranks = [rank for _, rank in sorted(reports(cluster.ddpctl("run", cwd=folder)).items())]

    assert [(rank["host"], rank["env"]["LOCAL_RANK"], rank["env"].get("CUDA_VISIBLE_DEVICES")) for rank in ranks] == [
        *(("node1", local, None) for local in "012"),
        *(("node2", local, "2,0") for local in "01"),
    ]
    nccl = {"NCCL_SOCKET_IFNAME": "=eth0", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    assert all(rank["env"].items() >= nccl.items() for rank in ranks)


def test_a_device_that_the_host_lacks_is_refused(cluster):
    result = cluster.ddpctl("run", cwd=plain_project(cluster, "devices = [1, 3]"))
    assert result.returncode == 3 and "there is no GPU 3" in result.stderr and "from 0-2" in result.stderr, result


def test_a_cpu_build_of_torch_is_refused_at_launch_or_else_fails_the_rank(cluster):
    need_module("torch")
    direct = cluster.ddpctl("run", cwd=plain_project(cluster, script="import torch", hosts=WITH_TORCH))
    assert direct.returncode == 3 and "it has 3 GPUs, but the torch of" in direct.stderr, direct
    hidden = "if True:\n    import torch.distributed as dist\n    dist.init_process_group('gloo')"
    late = cluster.ddpctl("run", cwd=plain_project(cluster, script=hidden, hosts=f"{WITH_TORCH}\ndevices = [1]"))
    assert late.returncode == 1 and "was planned on a GPU, but torch" in late.stderr, late
    assert "devices = []" in late.stderr

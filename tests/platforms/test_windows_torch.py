"""PyPI's torch for Windows, under Wine. Its Gloo has the same transport as that of macOS, and another than Linux's."""

from pathlib import Path

import pytest

from tests.platforms.test_windows_host import WindowsHost
from tests.support.wine import TORCH_PYTHON, windows_path

CHECKOUT = windows_path(Path(__file__).parents[2])
TRAIN = f"""
    import os, socket, sys
    import torch, torch.distributed as dist
    sys.path.append({CHECKOUT!r})
    from launcher.host.system.windows import network

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[dist.get_rank() + 1.0]])).backward()
    first = next(each for each in network.interfaces() if each.name == os.environ["GLOO_SOCKET_IFNAME"]).addresses[0]
    # A group tells its peers its address through its store, as a raw sockaddr.
    store = dist.FileStore("store", 2)
    group = dist.ProcessGroupGloo(store, dist.get_rank(), 2)
    told = open("store", "rb").read().count(socket.inet_aton(os.environ["MASTER_ADDR"]))
    print("gradient", model.module.weight.grad.item(), told, "on", os.environ["MASTER_ADDR"], "and not", first.ip)
    dist.barrier()
    if dist.get_rank() == 0:  # here Gloo would wait for half an hour
        dist.all_reduce(torch.ones(3))
"""


@pytest.fixture(scope="module")
def box(wine, tmp_path_factory):
    wine.argv(torch=True)  # which skips the tests where torch is not installed
    host = WindowsHost(tmp_path_factory.mktemp("box"), wine)
    yield host
    host.sshd.stop()


@pytest.fixture(scope="module")
def result(box):
    hosts = f"[hosts.box]\nprocs = 2\npython = '{windows_path(TORCH_PYTHON)}'\n[job]\nstop_grace = '1s'"
    return box.ddpctl("run", "job.py", cwd=box.project({"hosts.toml": hosts, "job.py": TRAIN}), timeout=280)


def test_ddp_trains_on_the_proved_address_and_not_on_its_interfaces_first(result):
    assert result.stdout.count("gradient 1.5 2 on 127.0.0.1 and not ::1") == 2, result


def test_a_rank_that_leaves_early_is_named_although_gloo_does_not_notice(result):
    assert (
        result.returncode == 1 and "rank 1 on box exited with code 0 while others still needed it" in result.stderr
    ), result


def test_pypis_build_is_known_to_lack_cuda_although_its_version_does_not_say_so(wine):
    ask = f"pythons.describe([{windows_path(TORCH_PYTHON)!r}], os.environ, ())[0]"
    code = f"import os; from launcher.host.agent import pythons; it = {ask}; print(it.packages['torch'], *it[3:5])"
    assert wine.python("-B", "-c", code, env={"PYTHONPATH": CHECKOUT}).stdout.split() == ["2.13.0", "cpu", "x86_64"]

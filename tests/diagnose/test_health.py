import pytest

from launcher.contract.checkup import Disk, GpuHolder, HostHealth, Torch
from launcher.contract.facts import Gpu, Memory
from launcher.diagnose.health import check_clocks, check_condition
from tests.support.sites import site

GPUS = {"gpus": (Gpu(0, "H100", Memory(80, 80)), Gpu(1, "H100", Memory(80, 80)))}


def messages(host, **condition):
    return [finding.message for finding in check_condition(host, HostHealth(**condition), "mine")]


def test_gpus_in_use_count_only_if_they_are_wanted_and_anothers():
    holders = (GpuHolder(0, 10, None, "mine"), GpuHolder(1, 11, None, "theirs"))
    assert messages(site("a", 1, facts=GPUS), gpu_holders=holders) == ["GPU 1 is in use by the job theirs"]
    assert messages(site("a", 1, facts=GPUS, devices=(0,)), gpu_holders=holders) == []


@pytest.mark.parametrize(
    ("cuda", "works", "expected"),
    [
        (None, False, ["it has GPUs, but torch 2 is built without CUDA"]),
        ("13.0", False, ["torch 2 cannot use its GPUs"]),
        ("13.0", True, []),
    ],
)
def test_a_torch_that_cannot_use_the_hosts_gpus_is_named(cuda, works, expected):
    assert messages(site("a", 1, facts=GPUS), torch=Torch("done", None, "2", cuda, works)) == expected


def test_a_low_memlock_limit_matters_only_beside_infiniband():
    assert messages(site("a", 1), memlock=65536) == []


def test_a_workdir_that_cannot_be_written_is_named():
    assert messages(site("a", 1), disks=(Disk("/data/job", 10**12, False),)) == ["/data/job cannot be written"]


def test_clocks_are_compared_with_each_other_and_within_what_a_slow_link_allows():
    assert list(check_clocks({"a": (500.0, 0.0), "b": (500.5, 0.0)})) == []
    assert list(check_clocks({"a": (0.0, 0.0), "b": (4.0, 3.0)})) == []
    assert [each.hosts for each in check_clocks({"a": (0.0, 0.0), "b": (4.0, 0.0)})] == [("b",)]

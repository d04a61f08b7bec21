"""A stand-in for nvidia-smi prints text that is written to its documented CSV format."""

import json
import sys

import pytest

from launcher.contract.facts import Gpu, GpuUser, Memory
from launcher.host import gpus as module
from launcher.host.gpus import gpu_users, gpus
from tests.support import processes
from tests.support.waiting import wait_until

MIB = 2**20
STAND_IN = """#!{python} -S
import json, sys
query, _, fields = sys.argv[1].partition("=")
assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
for row in json.loads({rows!r})[query]:
    print(row if isinstance(row, str) else ", ".join(str(row[field]) for field in fields.split(",")), end="\\r\\n")
"""


def card(index, name, total=81559, free=81000, busy=0):
    memory = {"memory.total": total, "memory.free": free}
    return {"index": index, "name": name, "uuid": f"GPU-{index}abc", "utilization.gpu": busy, **memory}


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(module, "OFF_PATH", ())

    def write(text):
        (tmp_path / "nvidia-smi").write_text(text)
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


@pytest.fixture
def machine(program):
    def install(cards, apps=()):
        rows = json.dumps({"--query-gpu": cards, "--query-compute-apps": apps})
        program(STAND_IN.format(python=sys.executable, rows=rows))

    return install


def test_gpus_come_with_their_memory_and_load(machine):
    machine([card(0, "NVIDIA H100 80GB HBM3"), card(1, "Quadro, with a comma", 24564, 1024, 97)])
    assert gpus() == [
        Gpu(0, "NVIDIA H100 80GB HBM3", Memory(81559 * MIB, 81000 * MIB), "GPU-0abc", 0.0),
        Gpu(1, "Quadro, with a comma", Memory(24564 * MIB, 1024 * MIB), "GPU-1abc", 97.0),
    ]


def test_a_gpu_that_hides_its_figures_still_counts(machine):
    machine([card(0, "NVIDIA GB10", "[N/A]", "[N/A]", "[Not Supported]")])
    assert gpus() == [Gpu(0, "NVIDIA GB10", Memory(0, 0), "GPU-0abc", None)]


def test_one_faulty_gpu_does_not_hide_the_others(machine):
    machine(["Unable to determine the device handle for GPU0000:01:00.0: Unknown Error", card(1, "A")])
    assert [gpu.number for gpu in gpus()] == [1]


def test_users_are_matched_to_gpu_numbers(machine):
    apps = [(4312, "GPU-1abc", 2048), (77, "GPU-0abc", "[N/A]"), (5, "GPU-gone", 1)]
    rows = [dict(zip(("pid", "gpu_uuid", "used_gpu_memory"), app, strict=True)) for app in apps]
    machine([card(0, "A"), card(1, "B")], rows)
    assert gpu_users() == [GpuUser(4312, 1, 2048 * MIB), GpuUser(77, 0, None)]


def test_without_the_program_nothing_is_started(monkeypatch):
    monkeypatch.setattr(module, "output_of", lambda *_: pytest.fail("started a program"))
    assert gpus() == gpu_users() == []


@pytest.mark.parametrize("text", ["#!/bin/sh\necho Failed to initialize NVML: version mismatch; exit 18", "no program"])
def test_a_broken_driver_means_no_gpus(program, text):
    program(text)
    assert gpus() == gpu_users() == []


def test_a_stuck_program_is_given_up_and_ended(program, tmp_path):
    program(f"#!/bin/sh\necho $$ > {tmp_path}/pid; exec /bin/sleep 600")
    assert gpus(timeout=2) == []
    wait_until(lambda: not processes.find(int((tmp_path / "pid").read_text())), "its end")

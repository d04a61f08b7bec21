"""Reading nvidia-smi, for which tests/support/nvidia.py stands in."""

import pytest

from launcher.contract.facts import Gpu, GpuUser, Memory
from launcher.host.system import gpus as module
from launcher.host.system.gpus import Driver, drivers, gpu_users, gpus, gpus_and_error
from tests.support import nvidia, processes
from tests.support.nvidia import app, card, uuid
from tests.support.waiting import wait_until

MIB = 2**20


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
    return lambda cards, apps=(): program(nvidia.program(cards, apps, newline="\r\n"))


def test_gpus_come_with_their_memory_and_load(machine):
    machine([card(0, "NVIDIA H100 80GB HBM3"), card(1, "Quadro, with a comma", 24564, 1024, 97)])
    assert gpus() == [
        Gpu(0, "NVIDIA H100 80GB HBM3", Memory(81559 * MIB, 81081 * MIB), uuid(0), 0.0),
        Gpu(1, "Quadro, with a comma", Memory(24564 * MIB, 1024 * MIB), uuid(1), 97.0),
    ]


def test_a_gpu_that_hides_its_figures_still_counts(machine):
    machine([card(0, "NVIDIA GB10", "[N/A]", "[N/A]", "[Not Supported]")])
    assert gpus() == [Gpu(0, "NVIDIA GB10", Memory(0, 0), uuid(0), None)]


def test_one_faulty_gpu_does_not_hide_the_others(machine):
    machine(["Unable to determine the device handle for GPU0000:01:00.0: Unknown Error", card(1, "A")])
    assert [gpu.number for gpu in gpus()] == [1]
    assert gpus_and_error()[1].startswith("Unable to determine the device handle")


def test_a_driver_without_a_gpu_and_a_warning_are_no_errors(machine):
    machine(["No devices were found"])
    assert gpus_and_error() == ([], None)
    machine([card(0), "WARNING: infoROM is corrupted at gpu 0000:03:00.0"])
    assert gpus_and_error()[1] is None


def test_users_are_matched_to_gpu_numbers(machine):
    machine([card(0, "A"), card(1, "B")], [app(4312, 1, 2048), app(77, 0, "[N/A]"), app(5, 9, 1)])
    assert gpu_users() == [GpuUser(4312, 1, 2048 * MIB), GpuUser(77, 0, None)]


def test_the_desktop_of_windows_does_not_count_as_a_user(machine):
    names = (r"C:\Windows\System32\dwm.exe", r"C:\Windows\explorer.exe", "[Insufficient Permissions]")
    desktop = [app(2000 + number, 0, "[N/A]", "C+G", name) for number, name in enumerate(names)]
    machine([card(0)], [*desktop, app(4312, 0, "[N/A]", "C", r"C:\Python312\python.exe")])
    assert gpu_users() == [GpuUser(4312, 0, None)]


def test_the_driver_and_the_capability_are_those_of_the_chosen_gpus(machine):
    machine([card(0), card(1, "Tesla V100", capability="7.0")])
    hopper, volta = Driver(590, 9.0), Driver(590, 7.0)
    assert drivers(None) == drivers(["MIG-1"]) == [hopper, volta]
    assert drivers(["1"]) == drivers([uuid(1)[:8]]) == [volta]
    assert drivers([]) == []


def test_a_driver_that_knows_no_capability_still_has_a_version(machine):
    machine([card(0, driver="470.182.03", capability=None)])
    assert drivers(None) == [Driver(470, None)]


def test_without_the_program_nothing_is_started(monkeypatch):
    monkeypatch.setattr(module, "output_of", lambda *_: pytest.fail("started a program"))
    assert gpus() == gpu_users() == []


@pytest.mark.parametrize("text", ["#!/bin/sh\necho Failed to initialize NVML: version mismatch; exit 18", "no program"])
def test_a_broken_driver_means_no_gpus(program, text):
    program(text)
    assert gpus() == gpu_users() == []


@pytest.mark.slow
def test_a_stuck_program_is_given_up_and_ended(program, tmp_path):
    program(f"#!/bin/sh\necho $$ > {tmp_path}/pid; exec /bin/sleep 600")
    assert gpus(timeout=2) == []
    wait_until(lambda: not processes.find(int((tmp_path / "pid").read_text())), "its end")

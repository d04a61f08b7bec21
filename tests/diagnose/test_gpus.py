from types import SimpleNamespace

import pytest

from launcher.config.model import Job, Serve
from launcher.contract.facts import Gpu, Memory, Python
from launcher.diagnose.checks import check_sites
from launcher.diagnose.gpus import check_gpus
from launcher.plan import variables
from launcher.plan.network import Link
from tests.support.sites import site

CARDS = (Gpu(0, "RTX 4090", Memory(24, 24), "GPU-a"), Gpu(1, "RTX 4090", Memory(24, 24), "GPU-b"))


def box(build="cpu", gpus=CARDS, **settings):
    python = Python(r"C:\venv\python.exe", "3.12.1", {"torch": "2.13.0"}, build)
    return site("box", 1, "windows", facts={"gpus": gpus, "python": python}, **settings)


def severities(host, needs=("torch",)):
    return [finding.severity for finding in check_gpus([host], {"box": needs})]


def test_a_cpu_build_on_a_host_with_gpus_is_refused_with_both_ways_out():
    (found,) = check_gpus([box()], {"box": ("torch",)})
    assert found.message == r"it has 2 GPUs, but the torch of C:\venv\python.exe is built without CUDA"
    assert "PyPI's torch for Windows has none" in found.remedy and "devices = []" in found.remedy
    assert (found.hosts, found.severity) == (("box",), "error")


@pytest.mark.parametrize(
    ("settings", "expected", "planned"),
    [
        ({}, ["error"], True),
        ({"devices": (1,), "procs": 4}, ["error"], True),
        ({"env": {"CUDA_VISIBLE_DEVICES": "GPU-b"}}, ["error"], True),
        ({"procs": 2}, ["warning"], False),
        ({"procs": 2, "env": {"DDPCTL_NEEDS_GPU": "1"}}, ["error"], True),
        ({"env": {"DDPCTL_NEEDS_GPU": "0"}}, ["warning"], False),
        ({"devices": ()}, [], False),
        ({"env": {"CUDA_VISIBLE_DEVICES": "-1"}}, [], False),
        ({"engine": "mlx"}, [], False),
        ({"gpus": ()}, [], False),
        ({"gpus": (), "devices": (0,)}, [], True),
        ({"build": "cuda 13.0"}, [], True),
        ({"build": None}, [], True),
        ({"build": "hip 7.2"}, ["error"], True),
    ],
)
def test_only_ranks_that_are_planned_on_gpus_must_have_them(settings, expected, planned):
    host = box(**settings)
    assert severities(host) == expected
    assert (variables.for_host(host.host, host.survey, Link("10.0.0.1", "")).get("DDPCTL_NEEDS_GPU") == "1") == planned


def test_a_program_that_may_not_use_torch_is_not_refused():
    assert (severities(box(), None), severities(box(), ())) == (["warning"], [])


def test_a_broken_driver_is_quoted_unless_no_gpu_is_wanted():
    facts = {"gpu_error": "Failed to initialize NVML: Driver/library version mismatch"}
    (found,) = check_gpus([site("a", 1, facts=facts)], {"a": ()})
    assert found.message.endswith(facts["gpu_error"]) and found.severity == "warning"
    assert list(check_gpus([site("a", 1, facts=facts, devices=())], {"a": ()})) == []


@pytest.mark.parametrize(("settings", "warnings"), [({}, 1), ({"layers": 8}, 0), ({"build": "cpu"}, 0)])
def test_a_server_on_amd_gpus_is_told_that_their_memory_is_not_planned(settings, warnings):
    host = box(**{"build": "hip 7.2", "gpus": (), **settings})
    config = SimpleNamespace(serve=Serve("model"), job=Job("job"))
    assert sum("AMD GPUs" in finding.message for finding in check_sites(config, [host], {"box": ()})) == warnings

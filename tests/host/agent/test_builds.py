"""The expected builds are those of the support matrix in PyTorch's RELEASE.md."""

import pytest

from launcher.contract.errors import Refused
from launcher.contract.facts import Python
from launcher.host.agent import builds
from launcher.host.system.gpus import Driver

VOLTA, ADA, BLACKWELL = 7.0, 8.9, 12.0


@pytest.mark.parametrize(
    ("family", "drivers", "tag"),
    [
        ("linux", [], None),
        ("windows", [], None),
        ("linux", [(580, ADA)], None),
        ("linux", [(None, None)], None),
        ("linux", [(535, ADA)], "cu126"),
        ("linux", [(580, VOLTA), (580, ADA)], "cu126"),
        ("windows", [(591, BLACKWELL)], "cu130"),
        ("windows", [(566, ADA)], "cu126"),
    ],
)
def test_the_build_fits_the_system_the_driver_and_every_gpu(family, drivers, tag):
    assert builds.torch_tag(family, [Driver(*each) for each in drivers]) == tag


@pytest.mark.parametrize(
    ("drivers", "message"),
    [
        ([(470, None)], "driver is 470, and torch needs 525 or later"),
        ([(570, BLACKWELL)], "driver is 570, and torch needs 580 or later"),
        ([(580, VOLTA), (580, BLACKWELL)], "compute capability 12.0 and 7.0"),
    ],
)
def test_gpus_that_no_build_fits_are_refused(drivers, message):
    with pytest.raises(Refused, match=message):
        builds.torch_tag("linux", [Driver(*each) for each in drivers])


@pytest.mark.parametrize(
    ("build", "usable"), [("cpu", False), ("cuda 13.0", False), ("cuda 12.8", True), (None, False)]
)
def test_an_installed_torch_is_used_only_if_the_driver_runs_it(build, usable):
    python = Python("python", "3.12.0", {}, build)
    assert builds.can_use(python, [Driver(550, ADA)]) == usable
    assert builds.can_use(python, [])


@pytest.mark.parametrize(
    ("family", "version", "machine", "fits"),
    [
        ("darwin", "3.9.6", "arm64", False),
        ("darwin", "3.14.2", "arm64", True),
        ("darwin", "3.12.0", "x86_64", False),
        ("windows", "3.12.0", "other", False),
        ("linux", "3.10.0", "aarch64", True),
        ("linux", "3.15.0", "x86_64", False),
    ],
)
def test_a_python_needs_a_version_and_a_machine_that_torch_has_wheels_for(family, version, machine, fits):
    assert builds.has_wheels(Python("python", version, {}, None, machine), family) == fits


@pytest.mark.parametrize(
    ("arch", "release", "message"), [("x86_64", "24.1.0", "Intel"), ("arm64", "22.6.0", "macOS 14")]
)
def test_a_mac_without_wheels_is_refused(arch, release, message):
    builds.check_mac("arm64", "23.0.0")
    with pytest.raises(Refused, match=message):
        builds.check_mac(arch, release)

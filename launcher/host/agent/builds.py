"""Which Python and which build of torch the server's venv gets on a host.

The numbers are those of the release that the server pins, torch 2.13, and change with that pin.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Family, Python
from launcher.host.system.gpus import Driver

PYTHONS = ((3, 10), (3, 14))  # the oldest and the newest that PyPI has wheels for
PYTHON_TO_FETCH = "3.13"
INDEX = "https://download.pytorch.org/whl"
INDEX_VARIABLE = "DDPCTL_TORCH_INDEX"  # names a mirror of it
FIRST_DARWIN = 23  # macOS 14
OR_THE_CPU = "to serve on the CPU, set `devices = []`"


class Build(NamedTuple):
    tag: str  # the folder in PyTorch's index, and the local part of the version
    cuda: int  # the major version. A driver runs every minor version of it
    first_driver: int
    capabilities: tuple[float, float]  # of the oldest and the newest GPU that it has code for


ON_PYPI_FOR_LINUX = Build("cu130", 13, 580, (7.5, float("inf")))
BUILDS = (ON_PYPI_FOR_LINUX, Build("cu126", 12, 525, (5.0, 9.0)))  # the preferred one first


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def has_wheels(python: Python, family: Family) -> bool:
    # A Mac's Python may be an Intel one under Rosetta, and one on Windows may have 32 bits.
    machine = {"darwin": "arm64", "windows": "x86_64"}.get(family, python.machine)
    return PYTHONS[0] <= numbers(python.version) <= PYTHONS[1] and python.machine == machine


def check_mac(arch: str, darwin_release: str) -> None:
    """Refuses a Mac for which neither torch nor MLX has wheels."""
    own = "set `python` to one that has the server's packages"
    if arch != "arm64":
        raise Refused(Finding("the server's packages have no build for Intel Macs", f"leave this host out, or {own}"))
    if numbers(darwin_release) < (FIRST_DARWIN,):
        raise Refused(Finding("the server's packages need macOS 14 or later", f"update macOS, or {own}"))


def can_use(python: Python, drivers: Sequence[Driver]) -> bool:
    """Whether this Python's torch runs on all of these GPUs."""
    return not drivers or any(numbers(python.cuda or "")[:1] == (build.cuda,) for build in _fitting(drivers))


def torch_tag(family: Family, drivers: Sequence[Driver]) -> str | None:
    """Names the build that must come from PyTorch's own index, or returns None if PyPI's will do."""
    if not drivers:
        return None
    fitting = _fitting(drivers)
    if not fitting:
        raise Refused(_no_build(drivers))
    return None if family == "linux" and fitting[0] is ON_PYPI_FOR_LINUX else fitting[0].tag


def _fitting(drivers: Sequence[Driver]) -> list[Build]:
    return [
        build
        for build in BUILDS
        if _has_code(build, drivers) and all(each.major is None or each.major >= build.first_driver for each in drivers)
    ]


def _has_code(build: Build, drivers: Sequence[Driver]) -> bool:
    oldest, newest = build.capabilities
    return all(each.capability is None or oldest <= each.capability <= newest for each in drivers)


def _no_build(drivers: Sequence[Driver]) -> Finding:
    if possible := [build.first_driver for build in BUILDS if _has_code(build, drivers)]:
        message = f"its NVIDIA driver is {drivers[0].major}, and torch needs {min(possible)} or later for these GPUs"
        return Finding(message, f"update the driver, or set `python` to one whose torch runs on it; {OR_THE_CPU}")
    capabilities = " and ".join(sorted({str(each.capability) for each in drivers}))
    message = f"no build of torch runs on GPUs of compute capability {capabilities}"
    return Finding(message, f"choose other GPUs with `devices`; {OR_THE_CPU}")

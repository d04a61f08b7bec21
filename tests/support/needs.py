"""Prerequisites: a missing one skips the test and says why, but fails in CI, where nothing may go untested."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("DDPCTL_TOOLS", "/opt/ddpctl-tools"))  # where .ci/setup.d installs


def need(condition, what):
    """`what` completes "needs ...". Works in a test, in a fixture and at the top of a module."""
    __tracebackhide__ = True
    if condition:
        return
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def find_program(name, *folders):
    places = [*map(str, folders), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(places))


def need_program(name, *folders):
    """The program's absolute path, from `folders` or PATH."""
    path = find_program(name, *folders)
    need(path, f"the program {name}")
    return path


def need_module(name):
    need(importlib.util.find_spec(name), f"the Python package {name}")


def need_root():
    need(hasattr(os, "geteuid") and os.geteuid() == 0, "root")

"""Prerequisites: a missing one skips the test and says why, but fails in CI, where nothing may go untested.

With `--quick`, asking for root, a lab, a download, a tool of .ci/setup.d or a framework leaves the test out.
"""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("DDPCTL_TOOLS", "/opt/ddpctl-tools"))  # where .ci/setup.d installs
QUICK_VARIABLE = "TEST_QUICK"  # set by `--quick`
SLOW_TO_IMPORT = ("torch", "transformers", "accelerate", "lightning", "mlx", "mlx_lm", "openai", "anthropic")


def need_full_suite(what):
    """Leaves the test out of `--quick`, also in CI. `what` completes "needs ..."."""
    __tracebackhide__ = True
    if os.environ.get(QUICK_VARIABLE):
        pytest.skip(f"not quick: needs {what}", allow_module_level=True)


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
    if any(Path(folder).is_relative_to(TOOLS) for folder in folders):
        need_full_suite(f"the program {name}")
    path = find_program(name, *folders)
    need(path, f"the program {name}")
    return path


def need_module(name):
    if name in SLOW_TO_IMPORT:
        need_full_suite(f"the Python package {name}")
    need(importlib.util.find_spec(name), f"the Python package {name}")


def need_root():
    need_full_suite("root")
    need(hasattr(os, "geteuid") and os.geteuid() == 0, "root")

import contextlib
import functools
import os
import resource
import secrets
import signal

import pytest

from tests.support import cluster as rigs
from tests.support.leaks import OWNER_VARIABLE, LeakCheck
from tests.support.needs import QUICK_VARIABLE, need_full_suite


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out what is slow, or needs root or a download")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        need_full_suite("time")


def pytest_configure(config):
    os.environ[QUICK_VARIABLE] = "1" if config.getoption("quick") else ""
    os.environ[OWNER_VARIABLE] = secrets.token_hex(8)
    # A shell starts its background jobs with Ctrl-C ignored, which every program that we start would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    resource.setrlimit = functools.partial(_unless_mlx_lms, resource.setrlimit)


def _unless_mlx_lms(setrlimit, kind, limits):
    """Importing mlx_lm lowers the hard limit on open files for good, to less than a later test's Wine needs."""
    if (kind, limits) != (resource.RLIMIT_NOFILE, (2048, 4096)):
        setrlimit(kind, limits)


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_real_home(tmp_path_factory):
    os.environ["DDPCTL_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["DDPCTL_CLAIMS"] = str(tmp_path_factory.mktemp("claims"))  # for `local` hosts that have GPUs


@pytest.fixture(scope="module", autouse=True)
def _state_per_module(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDPCTL_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _no_leaked_processes():
    check = LeakCheck()
    yield
    leaked = check.leaked()
    for process in leaked:
        process.kill()
    if leaked:
        pytest.fail("left running:\n" + "\n".join(f"  {p.pid} {p.command}" for p in leaked), pytrace=False)


@pytest.fixture(scope="module")
def make_cluster(tmp_path_factory):
    """make_cluster(hosts, **options of Lab.up) gives a cluster that lasts to the end of the module."""
    with contextlib.ExitStack() as stack:

        def make(hosts=2, **lab_options):
            made = rigs.make_cluster(tmp_path_factory.mktemp("cluster"), hosts, **lab_options)
            stack.callback(made.down)
            return made

        yield make


@pytest.fixture(scope="module")
def cluster(make_cluster):
    """Three hosts: node1, node2 and node3."""
    return make_cluster(3)

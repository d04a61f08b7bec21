import contextlib
import os
import secrets
import signal

import pytest

from tests.support import cluster as rigs
from tests.support.leaks import OWNER_VARIABLE, LeakCheck


def pytest_configure():
    os.environ[OWNER_VARIABLE] = secrets.token_hex(8)
    # A shell starts its background jobs with Ctrl-C ignored, which every program that we start would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_real_home(tmp_path_factory):
    os.environ["DDPCTL_HOME"] = str(tmp_path_factory.mktemp("state"))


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

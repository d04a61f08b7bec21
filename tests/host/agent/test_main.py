"""When an agent starts a fork server."""

import os
import sys

import pytest

from launcher import Cluster
from tests.support import processes
from tests.support.leaks import OWNER_VARIABLE
from tests.support.needs import need
from tests.support.waiting import wait_until

need(sys.platform == "linux", "Linux")


def fork_servers():
    mark = f"{OWNER_VARIABLE}={os.environ[OWNER_VARIABLE]}"
    return [each for each in processes.every() if "fork server" in each.command and each.has_variable(mark)]


@pytest.fixture
def local(tmp_path):
    (tmp_path / "hosts.toml").write_text('hosts = ["local"]\n[job]\ncommand = ["true"]')
    with Cluster(tmp_path) as cluster:
        yield cluster


def test_an_agent_that_begins_with_a_launch_has_one(local):
    assert local.run().state == "succeeded"
    assert len(wait_until(fork_servers, "the fork server")) == 1


def test_an_agent_that_began_by_looking_can_still_launch(local):
    assert local.status().state == "none"
    assert local.run().state == "succeeded"

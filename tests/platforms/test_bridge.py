"""Stock DDP with ranks on Windows torch under Wine."""

import re
import sys

import pytest

from tests.support.bridge import TRAIN, assert_trained_as_one_process
from tests.support.cluster import Cluster
from tests.support.sshd import Client
from tests.support.waiting import wait_until
from tests.support.wine import TORCH_PYTHON, windows_path

pytestmark = pytest.mark.timeout(600)


class Boxes(Cluster):
    """Two logins that lead to Wine."""

    def __init__(self, folder, wine):
        super().__init__(folder, 0)
        self._client = Client(folder / "controller")
        self.servers = {name: wine.sshd(name, self._client.public_key) for name in ("box1", "box2")}
        for name, server in self.servers.items():
            self._client.add(name, server)

    def command(self, *argv):
        return ["env", *map("=".join, self._client.variables.items()), *map(str, argv)]


@pytest.fixture(scope="module")
def boxes(wine, tmp_path_factory):
    wine.argv(torch=True)  # skips the tests if it is missing
    made = Boxes(tmp_path_factory.mktemp("boxes"), wine)
    yield made
    for server in made.servers.values():
        server.stop()


def box(name):
    return f"[hosts.{name}]\npython = '{windows_path(TORCH_PYTHON)}'\nworkdir = 'C:\\{name}'\n"


def train(boxes, wine, hosts, backend, collectives="auto"):
    # Wine has this machine's addresses.
    rest = '[defaults]\nenv = { OMP_NUM_THREADS = "1" }\n'
    rest += f'[job]\ncollectives = "{collectives}"\n'
    text = re.sub(r"(\[hosts\.\w+\]\n)", r'\1address = "127.0.0.1"\n', hosts) + rest
    project = boxes.project({"hosts.toml": text, "job.py": TRAIN})
    result = boxes.ddpctl("run", "job.py", backend, cwd=project, timeout=500)
    wait_until(lambda: not wine.running(), "every Python to end")
    return result


def test_linux_and_windows_train_together(boxes, wine):
    result = train(boxes, wine, f'[hosts.pc]\nssh = "local"\npython = "{sys.executable}"\n{box("box1")}', "nccl")
    assert assert_trained_as_one_process(result, 2) == ["linux", "win32"]
    assert "collectives go through the bridge, because ranks are on Linux and Windows" in result.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "collectives", "bridged"), [("gloo", "auto", False), ("nccl", "auto", True), ("gloo", "bridge", True)]
)
def test_two_windows_hosts_train_for_a_controller_that_takes_no_rank(boxes, wine, backend, collectives, bridged):
    hosts = f'[hosts.pc]\nssh = "local"\nprocs = 0\n{box("box1")}{box("box2")}'
    result = train(boxes, wine, hosts, backend, collectives)
    assert assert_trained_as_one_process(result, 2) == ["win32", "win32"]
    assert ("collectives go through the bridge" in result.stderr) is bridged

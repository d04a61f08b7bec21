"""The real controller and a real sshd, with agents, supervisors and ranks on Windows Python under Wine."""

import os

import pytest

from tests.support.cluster import Cluster
from tests.support.sshd import Client, free_port
from tests.support.waiting import wait_until

WAITER = """
    import os, socket, subprocess, sys, time

    def wait_for_ever():
        while True:
            time.sleep(0.1)

    stray = [sys.executable, "-c", "import time; time.sleep(300)"]
    subprocess.Popen(stray, creationflags=subprocess.DETACHED_PROCESS)
    print(sys.platform, os.environ["RANK"], sys.argv[1:], os.environ["NOTE"], os.environ["TOKEN"] == "hunter2hunter2")
    master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        store = socket.create_server(master)
    while (link := socket.socket()).connect_ex(master):
        time.sleep(0.1)
    link.send(b"x")
    wait_for_ever()
"""
FAILER = """
    import os, time
    if os.environ["RANK"] == "1":
        raise ValueError("batch has 0 rows")
    time.sleep(300)
"""


class WindowsHost(Cluster):
    def __init__(self, folder, wine):
        super().__init__(folder, 0)
        self._client = Client(folder / "controller")
        self.sshd = wine.sshd("box", self._client.public_key)
        self._client.add("box", self.sshd)

    def command(self, *argv):
        return ["env", *map("=".join, self._client.variables.items()), *map(str, argv)]


@pytest.fixture(scope="module")
def box(wine, tmp_path_factory):
    host = WindowsHost(tmp_path_factory.mktemp("box"), wine)
    yield host
    host.sshd.stop()


@pytest.fixture(autouse=True)
def _nothing_is_left(wine):
    yield
    wait_until(lambda: not wine.running(), "every Python to end")


def test_a_job_is_synced_started_seen_and_stopped(box, wine):
    hosts = rf"""
        [hosts.box]
        procs = 2
        workdir = 'C:\my jobs\é'
        [job]
        script = "src/wait.py"
        args = ['two "words"', "%PATH%", "☃"]
        env = {{ NOTE = "a&b" }}
        master_port = {free_port()}
        secrets = ["TOKEN"]
        stop_grace = "1s"
    """
    data = os.urandom(300_000) + b"\r\n\n\x1a"
    project = box.project({"hosts.toml": hosts, "src/wait.py": WAITER, "data.bin": data})
    options = {"cwd": project, "env": {"TOKEN": "hunter2hunter2"}, "check": True}

    def status_once_joined():
        status = box.ddpctl("status", "--json", **options).json()
        return all(rank["reached_master"] for rank in status["ranks"]) and status

    box.ddpctl("start", **options)
    try:
        assert (wine.drive / "my jobs/é/data.bin").read_bytes() == data
        status = wait_until(status_once_joined, "the ranks to reach the master", 120)
        assert [(rank["host"], rank["state"]) for rank in status["ranks"]] == [("box", "running")] * 2
        assert all(rank["memory_bytes"] > 1_000_000 for rank in status["ranks"])
        lines = box.ddpctl("logs", **options).stdout.splitlines()
        said = """['two "words"', '%PATH%', '☃'] a&b True"""
        assert sorted(lines) == [f"[box:{rank}] win32 {rank} {said}" for rank in (0, 1)]
        assert "wait_for_ever" in box.ddpctl("stacks", **options).stdout
    finally:
        box.ddpctl("stop", **options)


def test_a_failed_rank_is_named_and_its_peer_is_ended(box):
    project = box.project({"fail.py": FAILER, "hosts.toml": 'hosts = ["box"]\n[job]\nstop_grace = "1s"'})
    result = box.ddpctl("run", "--procs", "2", "fail.py", cwd=project)
    assert result.returncode == 1, result
    assert "rank 1 on box" in result.stderr and "ValueError: batch has 0 rows" in result.stderr, result


def test_a_file_name_that_windows_forbids_is_refused_by_name(box):
    project = box.project({"train.py": "", "runs/12:30.txt": ""})
    result = box.ddpctl("run", "-H", "box", "train.py", cwd=project)
    assert result.returncode == 3, result
    assert "runs/12:30.txt" in result.stderr and "Windows does not allow ':'" in result.stderr, result

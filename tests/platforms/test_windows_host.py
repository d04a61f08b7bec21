"""The real controller and a real sshd, with agents, supervisors and ranks on Windows Python under Wine."""

import json
import os

import pytest

from tests.support.sshd import free_port
from tests.support.waiting import wait_until
from tests.support.wine import WindowsHost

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
        lines = [line for line in box.ddpctl("logs", **options).stdout.splitlines() if ":ddpctl]" not in line]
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


def test_two_hosts_get_a_push_and_share_checkpoints(box, wine):
    script = """
        import os, pathlib, shutil, time
        rank, step = os.environ["RANK"], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("found", sorted(path.as_posix() for path in pathlib.Path().glob("ckpt/*/*")))
        os.makedirs(f"ckpt/step{step}")
        shutil.copy("data.bin", f"ckpt/step{step}/rank{rank}.bin")
        while len(os.listdir(f"ckpt/step{step}")) < 2:
            time.sleep(0.1)
        if step == 0:
            time.sleep(600) if rank == "0" else os._exit(1)
        if rank == "0":
            shutil.rmtree("ckpt/step0")
    """
    hosts = r"""
        [hosts.box]
        workdir = 'C:\shared é'
        [hosts.other]
        ssh = "box"
        workdir = 'C:\other'
        [job]
        shared = ['ckpt\']
        max_restarts = 1
        stop_grace = "1s"
    """
    data = os.urandom(1_200_000) + b"\r\n\n\x1a"
    project = box.project({"hosts.toml": hosts, "job.py": script, "data.bin": data, ".gitignore": "data.bin"})

    box.ddpctl("push", "data.bin", cwd=project, check=True)
    result = box.ddpctl("run", "job.py", cwd=project, check=True, timeout=280)

    assert result.stdout.count("found ['ckpt/step0/rank0.bin', 'ckpt/step0/rank1.bin']") == 2, result
    for workdir in (wine.drive / "shared é", wine.drive / "other"):
        files = {str(path.relative_to(workdir)): path.read_bytes() == data for path in workdir.glob("ckpt/*/*")}
        assert files == {"ckpt/step1/rank0.bin": True, "ckpt/step1/rank1.bin": True}


def test_a_file_name_that_windows_forbids_is_refused_by_name(box):
    project = box.project({"train.py": "", "runs/12:30.txt": ""})
    result = box.ddpctl("run", "-H", "box", "train.py", cwd=project)
    assert result.returncode == 3, result
    assert "runs/12:30.txt" in result.stderr and "Windows does not allow ':'" in result.stderr, result


@pytest.mark.long
def test_a_sweep_takes_turns_waits_in_the_debugger_and_tells_of_its_end(box, wine):
    hosts = r"""
        [hosts.box]
        workdir = 'C:\swept'
        [job]
        on_exit = ["python", "-c", "import sys; open(r'C:\\told.json', 'w').write(sys.stdin.read())"]
    """
    project = box.project({"hosts.toml": hosts, "job.py": "import sys\nif sys.argv[1] == 'a':\n    breakpoint()\npass"})
    box.ddpctl("sweep", "--set", "x=a,b", "job.py", "{x}", cwd=project, check=True)
    box.ddpctl("start", "--name", "next", "--wait", "job.py", "c", cwd=project, check=True)
    top = box.ddpctl("top", "--json", cwd=project, check=True).json()
    assert [each["job"] for each in top["queue"]] == [project.name, "next"] and top["hosts"][0]["memory_total"]

    wait_until(lambda: "waits at" in box.ddpctl("logs", cwd=project).stdout, "the breakpoint", 60)
    assert "'a'" in box.ddpctl("attach", input="p sys.argv[1]\ncontinue\n", cwd=project, check=True).stdout

    for name in (project.name, "next"):
        box.ddpctl("wait", "--name", name, cwd=project, check=True)
    assert json.loads((wine.drive / "told.json").read_text())["state"] == "succeeded"
    assert not list(wine.drive.glob("ProgramData/ddpctl-claim-*"))

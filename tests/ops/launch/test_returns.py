"""`wait`, `restart_args`, and hosts that come back."""

import pytest

from tests.support.waiting import wait_until

# Stays in its first attempt, and ends well in any other.
JOB = """
    import os, sys, time
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("attempt", attempt, "with", sys.argv[1:], os.environ["TOKEN"] == "hunter2-hunter2")
    open("began", "w").close()
    time.sleep(600 if attempt == "0" else 0)
"""
SETTINGS = """
    [job]
    script = "job.py"
    secrets = ["TOKEN"]
    max_restarts = 1
    restart_args = ["--resume"]
    on_lost_host = "wait"
    stop_grace = 1
"""
TOKEN = {"TOKEN": "hunter2-hunter2"}


@pytest.fixture
def running(cluster):
    """A project whose job runs, and the `run` that is attached to it."""
    assert cluster.lab
    project = cluster.project({"job.py": JOB, "hosts.toml": cluster.hosts_file(SETTINGS)})
    with cluster.popen("run", cwd=project, env=TOKEN) as run:
        try:
            marks = [cluster.home(host) / "ddpctl" / project.name / "began" for host in cluster.hosts]
            wait_until(lambda: all(mark.exists() for mark in marks), "the ranks")
            yield project, run
        finally:
            run.kill()
            cluster.ddpctl("stop", cwd=project)


def assert_resumed(text):
    for rank in range(3):
        assert f"[node{rank + 1}:{rank}] attempt 1 with ['--resume'] True" in text


def test_run_brings_back_a_first_host_that_was_replaced_by_an_empty_one(cluster, running):
    _, run = running
    cluster.lab.cut(1)
    cluster.lab.reboot(1)
    cluster.on(1, "rm -rf .ddpctl ddpctl")
    cluster.lab.heal(1)

    out, err = run.communicate(timeout=180)

    assert run.returncode == 0, err
    assert "attempt 0 with [] True" in out
    assert_resumed(out)
    assert "node1 is back, empty" in err


@pytest.mark.parametrize("rebooted", [[2], [1, 2, 3]])
def test_a_wait_that_attaches_later_brings_back_rebooted_hosts(cluster, running, rebooted):
    project, run = running
    run.kill()
    for host in rebooted:
        cluster.lab.reboot(host)
    if rebooted == [2]:
        assert cluster.ddpctl("status", "--json", cwd=project).json()["state"] == "restarting"

    status = cluster.ddpctl("wait", "--json", cwd=project, env=TOKEN, check=True).json()

    assert (status["state"], status["attempt"]) == ("succeeded", 1)
    assert_resumed(cluster.ddpctl("logs", cwd=project).stdout)


def test_a_run_that_was_stopped_while_its_hosts_were_down_stays_down(cluster, running):
    project, run = running
    run.kill()
    for host in (1, 2, 3):
        cluster.lab.reboot(host)
    cluster.ddpctl("stop", cwd=project, check=True)

    result = cluster.ddpctl("wait", cwd=project, env=TOKEN)

    assert result.returncode == 1
    assert "is back" not in result.stderr


def test_wait_gives_the_code_and_the_cause_of_a_run_that_has_ended(cluster):
    project = cluster.project({"job.py": "print('hello'); raise SystemExit(7)"})
    assert "has not run" in cluster.ddpctl("wait", "-H", "node1", cwd=project).stderr
    cluster.ddpctl("run", "-H", "node1", "--python", cluster.python, "job.py", cwd=project)

    result = cluster.ddpctl("wait", "-H", "node1", cwd=project)

    assert (result.returncode, result.stdout) == (7, "")
    assert "rank 0 on node1 exited with code 7" in result.stderr

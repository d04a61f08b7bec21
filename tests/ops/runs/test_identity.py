"""A live job is seen, whatever its hosts are called and however far its launch has come."""

import pytest

from tests.support.jobs import STAY
from tests.support.local import TWO_HOSTS, LocalProject
from tests.support.setups import plain_project
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

JOB = '[job]\nscript = "t.py"\n'


@pytest.fixture
def project(tmp_path):
    project = LocalProject(tmp_path, {"t.py": STAY}, TWO_HOSTS + JOB)
    yield project
    project.ddpctl("stop", "-H", "local")


def test_status_sees_a_launch_that_is_in_setup_and_stop_ends_it(project):
    project.write({"hosts.toml": TWO_HOSTS + JOB + 'setup = ["sh", "-c", "touch began; sleep 600"]'})
    launch = project.popen("start")
    wait_until((project.path / "began").exists, "setup")
    assert project.ddpctl("status", "--json").json()["state"] == "starting"
    assert project.ddpctl("stop", "--json").json()["was_running"]
    assert "ended by `ddpctl stop`" in launch.communicate()[1] and launch.returncode == 3
    assert project.ddpctl("status", "--json").json()["state"] == "none"


def test_a_host_that_is_spelled_otherwise_still_shows_its_run(project):
    project.ddpctl("start", check=True)
    project.write({"hosts.toml": f'[hosts.local]\n[hosts.other]\nssh = "local"\n{JOB}'})
    assert [rank["state"] for rank in project.ddpctl("status", "--json").json()["ranks"]] == ["running"] * 2
    wait_until(lambda: "joined" in project.ddpctl("logs", "--rank", "1", check=True).stdout, "rank 1's line")
    assert [group["ranks"] for group in project.ddpctl("stacks", "--json").json()["stacks"]] == [[0, 1]]
    project.write({"hosts.toml": f'[hosts.third]\nssh = "local"\n{JOB}'})
    assert "already running (run 1)" in project.ddpctl("start").stderr
    assert "(run 2)" in project.ddpctl("start", "--replace", check=True).stderr
    assert project.ddpctl("status", "--json", "--run", "1").json()["state"] == "stopped"


def test_a_job_that_runs_on_other_hosts_is_not_started_twice(make_cluster):
    cluster = make_cluster(2)
    assert cluster.lab  # hosts that are machines of their own
    folder = plain_project(cluster, script=STAY)

    def ddpctl(*words, **options):
        return cluster.ddpctl(*words, cwd=folder, **options)

    try:
        ddpctl("start", "-H", "node1", check=True)
        assert "ddpctl stop -H node1" in ddpctl("start", "-H", "node2").stderr
        ddpctl("start", "-H", "node2", env={"DDPCTL_HOME": str(folder.parent / "another controller")}, check=True)
        assert "is live too, on node1" in ddpctl("status").output
    finally:
        ddpctl("stop", check=True)


def test_a_replacement_that_would_be_refused_leaves_the_job_running(project):
    project.ddpctl("start", check=True)
    result = project.ddpctl("start", "--replace", "--python", "/nowhere/python")
    assert result.returncode == 3 and "run 1 is left running" in result.stderr
    assert project.ddpctl("status", "--json").json()["state"] == "running"


def test_following_logs_ends_with_its_reader_or_with_the_cause(project):
    project.ddpctl("start", check=True)
    follow = project.popen("logs", "-f")
    assert all("joined" in follow.stdout.readline() for _ in range(2))
    follow.stdout.close()
    assert follow.wait() == 141
    follow.stderr.close()
    project.write({"bad.py": "raise ValueError('no rows')"})
    project.ddpctl("run", "--replace", "bad.py")
    assert "ValueError: no rows" in project.ddpctl("logs", "-f", check=True).stderr

"""Whole jobs through the command line on `local` hosts, which need neither root nor sshd."""

import os
import sys
import textwrap

import pytest

from tests.support.cluster import run
from tests.support.lab import CHECKOUT
from tests.support.waiting import wait_until


@pytest.fixture
def job(tmp_path):
    """job(script, settings of [job]) writes a project for two hosts, and returns a function that runs ddpctl in it."""
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT), "DDPCTL_HOME": str(tmp_path / "state"), "TOKEN": "hunter2-x"}
    project = tmp_path / "job"
    project.mkdir()

    def ddpctl(*words, **options):
        return run([sys.executable, "-m", "launcher", *words], cwd=project, env=env, text=True, **options)

    def write(script, settings=""):
        (project / "job.py").write_text(textwrap.dedent(script))
        (project / "hosts.toml").write_text(f'hosts = ["local", "local"]\n[job]\nscript = "job.py"\n{settings}')
        return ddpctl

    return write


def test_a_failed_job_restarts_and_then_succeeds(job):
    script = """
        import os, sys
        if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
            sys.exit(7)
    """
    ddpctl = job(script, "max_restarts = 1")

    ddpctl("run", check=True)

    status = ddpctl("status", "--json").json()
    assert (status["state"], status["attempt"]) == ("succeeded", 1)


def test_a_failed_run_names_its_culprit_and_hides_the_secret(job):
    script = """
        import os, time
        if os.environ["RANK"] == "1":
            raise ValueError("bad token " + os.environ["TOKEN"])
        time.sleep(600)
    """

    result = job(script, 'secrets = ["TOKEN"]')("run")

    assert result.returncode == 1
    assert "rank 1 on local-2 exited with code 1" in result.stderr
    assert "ValueError: bad token ***" in result.stderr
    assert "hunter2" not in result.output


def test_a_started_job_shows_its_logs_and_stacks_until_it_is_stopped(job):
    script = """
        import os, socket, time
        master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = socket.create_server(master) if os.environ["RANK"] == "0" else None
        while (connection := socket.socket()).connect_ex(master):
            time.sleep(0.02)

        def train():
            print("rank", os.environ["RANK"], "is training")
            time.sleep(600)

        train()
    """
    ddpctl = job(script)

    ddpctl("start", check=True)
    try:
        wait_until(lambda: ddpctl("logs").stdout.count("is training") == 2, "both ranks' lines")
        assert "in train" in ddpctl("stacks", check=True).stdout
    finally:
        ddpctl("stop", check=True)

    assert ddpctl("status", "--json").json()["state"] == "stopped"


def test_the_status_of_a_failed_job_suggests_that_jobs_log(job):
    ddpctl = job("import os, sys; sys.exit(int(os.environ['RANK']))")
    ddpctl("run", "--name", "other")
    for options in ([], ["--watch"]):
        assert "ddpctl logs --name other --rank 1" in ddpctl("status", "--name", "other", *options).stdout

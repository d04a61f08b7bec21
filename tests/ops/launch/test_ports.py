import contextlib
import json
import subprocess

import pytest

from tests.support.jobs import REPORT, STAY, reports
from tests.support.waiting import wait_until

LISTEN = "import os, socket, time; s = socket.create_server(('', {})); print(os.getpid(), flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def _own_network(cluster):
    assert cluster.lab


@contextlib.contextmanager
def stranger(cluster, port, root=False):
    argv = cluster.command_on(1, "/usr/bin/python3", "-c", LISTEN.format(port), root=root)
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        pid = int(process.stdout.readline())
        try:
            yield process, pid
        finally:
            if process.poll() is None:
                cluster.on(1, f"kill {pid}", root=True)


def job(cluster, script, settings=""):
    hosts = cluster.hosts_file(f'[job]\nscript = "job.py"\n{settings}', hosts=["node1", "node2"])
    return cluster.project({"job.py": script, "hosts.toml": hosts})


def ports(result):
    return {rank["env"]["MASTER_PORT"] for rank in reports(result).values()}


def test_a_stranger_on_the_default_port_makes_ddpctl_take_the_next(cluster):
    with stranger(cluster, 29501) as (process, _):
        assert ports(cluster.ddpctl("run", cwd=job(cluster, REPORT))) == {"29502"}
        assert process.poll() is None


def test_a_stranger_on_a_pinned_port_is_named_and_left_alive_unless_forced(cluster):
    project = job(cluster, REPORT, "master_port = 29777")
    with stranger(cluster, 29777) as (process, pid):
        refused = cluster.ddpctl("run", cwd=project)

        assert refused.returncode == 3
        assert f"node1: port 29777 is held by pid {pid} (" in refused.stderr
        assert "python3" in refused.stderr and "user user1" in refused.stderr and "--force" in refused.stderr
        assert process.poll() is None

        assert ports(cluster.ddpctl("run", "--force", cwd=project)) == {"29777"}
        assert process.wait(30) != 0


def test_the_port_of_another_user_is_named_even_with_force(cluster):
    with stranger(cluster, 29778, root=True) as (process, _):
        refused = cluster.ddpctl("run", "--force", cwd=job(cluster, REPORT, "master_port = 29778"))

        assert refused.returncode == 3
        assert "user root" in refused.stderr
        assert process.poll() is None


@pytest.mark.parametrize("same_job", [True, False])
def test_leftovers_of_an_earlier_run_are_ended_before_launch(cluster, same_job):
    project = job(cluster, STAY, "master_port = 29779")
    cluster.ddpctl("start", cwd=project, check=True)
    (supervisor,) = [process for process in cluster.processes(1) if "host.supervisor" in process.command]
    (rank,) = [process for process in cluster.processes(1) if process.command.endswith("job.py")]
    supervisor.kill()
    wait_until(lambda: not cluster.processes(2), "the other host to give up")
    assert rank.alive
    project = project if same_job else job(cluster, "", "master_port = 29779")
    (project / "next.py").write_text(REPORT.replace("\n    ", "\n"))

    assert ports(cluster.ddpctl("run", "next.py", cwd=project)) == {"29779"}
    assert not rank.alive


def test_two_jobs_get_two_ports_even_if_the_first_has_not_opened_its_own(cluster):
    slow = job(cluster, "import time; print('loading'); time.sleep(600)")
    with cluster.popen("run", cwd=slow) as first:
        first.stdout.readline()
        try:
            taken = cluster.ddpctl("status", "--json", cwd=slow).json()["master"]["port"]
            assert ports(cluster.ddpctl("run", cwd=job(cluster, REPORT))) == {str(taken + 1)}
            pinned = cluster.ddpctl("run", "--json", cwd=job(cluster, REPORT, f"master_port = {taken}"))
            assert f"belongs to the running job {slow.name}" in json.loads(pinned.stdout)["findings"][0]["message"]
        finally:
            cluster.ddpctl("stop", cwd=slow, check=True)


def test_force_spares_another_live_job(cluster):
    first = job(cluster, STAY, "master_port = 29780")
    cluster.ddpctl("start", cwd=first, check=True)
    try:
        refused = cluster.ddpctl("run", "--force", cwd=job(cluster, REPORT, "master_port = 29780"))
        assert f"belongs to the running job {first.name}" in refused.stderr
        assert cluster.ddpctl("status", "--json", cwd=first).json()["state"] == "running"
    finally:
        cluster.ddpctl("stop", cwd=first, check=True)


def test_a_run_whose_supervisor_never_began_keeps_no_port(cluster):
    project = job(cluster, REPORT, "master_port = 29781")
    cluster.ddpctl("run", cwd=project, check=True)
    wait_until(lambda: not cluster.processes(1), "the supervisor to end")
    cluster.on(1, f"rm .ddpctl/jobs/{project.name}/node1/runs/*/events.jsonl")

    assert ports(cluster.ddpctl("run", cwd=project)) == {"29781"}

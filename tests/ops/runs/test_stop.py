"""What lives and what dies: with no controller, at a stop, and when a host goes away."""

import contextlib
import os
import signal

from tests.support.jobs import STAY
from tests.support.waiting import wait_until

STUBBORN = """
    import os, signal, subprocess
    subprocess.Popen(["sh", "-c", "setsid env -i sleep 601 &"])
    signal.signal(signal.SIGTERM, lambda *_: print("got SIGTERM"))
"""


def project_of(cluster, script, settings=""):
    hosts = cluster.hosts_file(f'[job]\nscript = "train.py"\nstop_grace = 4\n{settings}')
    return cluster.project({"train.py": script, "hosts.toml": hosts})


def running(cluster, text, hosts=None):
    return [each for host in hosts or cluster.hosts for each in cluster.processes(host) if text in each.command]


def status(cluster, project):
    return cluster.ddpctl("status", "--json", cwd=project).json()


def test_with_no_controller_a_failure_ends_the_rest_but_a_success_ends_nobody(cluster):
    waits = """
    while not os.path.exists("exit"):
        time.sleep(0.05)
    os._exit(int(open("exit").read()))
    """
    project = project_of(cluster, STUBBORN + STAY.replace("    time.sleep(600)\n", waits))
    cluster.ddpctl("start", cwd=project, check=True)
    cluster.on("node1", f"cd ddpctl/{project.name} && echo 0 > draft && mv draft exit")
    wait_until(lambda: not running(cluster, "train.py", ["node1"]), "rank 0 to end")
    assert [rank["state"] for rank in status(cluster, project)["ranks"]] == ["succeeded", "running", "running"]

    cluster.on("node2", f"cd ddpctl/{project.name} && echo 5 > draft && mv draft exit")
    wait_until(lambda: not running(cluster, ""), "everything to end")
    ranks = status(cluster, project)["ranks"]
    assert [(rank["state"], rank["exit_code"]) for rank in ranks[1:]] == [("failed", 5), ("stopped", 137)]
    assert ranks[2]["last_line"] == "got SIGTERM"


def test_ctrl_c_leaves_nothing_of_the_job_and_spares_another_on_the_same_hosts(cluster):
    other = project_of(cluster, STAY)
    cluster.ddpctl("start", cwd=other, check=True)
    spared = running(cluster, "train.py")
    run = cluster.popen("run", cwd=project_of(cluster, STUBBORN + STAY))
    for _ in cluster.hosts:
        assert "joined" in run.stdout.readline()
    wait_until(lambda: len(running(cluster, "sleep 601")) >= 3, "the daemons")
    run.send_signal(signal.SIGINT)
    assert run.communicate(timeout=60)[0].count("got SIGTERM") == 3 and run.returncode == 130
    assert not running(cluster, "sleep 601") and set(running(cluster, "train.py")) == set(spared)
    assert "is stopped" in cluster.ddpctl("stop", cwd=other, check=True).stderr
    assert "was not running" in cluster.ddpctl("stop", cwd=other, check=True).stderr


def test_a_shutdown_is_a_lost_host_and_not_a_stop(cluster):
    project = project_of(cluster, STAY, "max_restarts = 2")
    cluster.ddpctl("start", cwd=project, check=True)
    for process in running(cluster, "host.supervisor", ["node2"]) + running(cluster, "train.py", ["node2"]):
        with contextlib.suppress(ProcessLookupError):  # the supervisor may have ended its rank already
            os.kill(process.pid, signal.SIGTERM)
    wait_until(lambda: not running(cluster, ""), "everything to end")
    found = status(cluster, project)
    assert (found["state"], found["cause"]["kind"], found["cause"]["host"]) == ("failed", "lost", "node2")
    assert "SIGTERM" in found["cause"]["summary"]


def test_a_silent_host_is_reported_and_stop_names_it_and_stops_the_rest(cluster):
    lab, project = cluster.lab, project_of(cluster, STAY, "peer_timeout = 300")
    cluster.ddpctl("start", cwd=project, check=True)
    logs = cluster.popen("logs", "-f", "--tail", "1", cwd=project)
    assert all("joined" in logs.stdout.readline() for _ in cluster.hosts)
    lab.cut(3)
    try:
        looking = cluster.popen("status", cwd=project)
        assert "node3 has gone silent" in logs.stdout.readline()
        assert "node3: unreachable" in looking.communicate(timeout=60)[0] and looking.returncode == 0
        stop = cluster.ddpctl("stop", cwd=project)
        assert stop.returncode == 3 and "node3: could not be stopped" in stop.stderr
        assert not running(cluster, "train.py", ["node1", "node2"]) and running(cluster, "train.py", ["node3"])
    finally:
        lab.heal(3)
    logs.communicate(timeout=100)
    wait_until(lambda: not running(cluster, ""), "node3 to end its share by itself", 100)
    assert status(cluster, project)["state"] == "stopped"


def test_deleting_the_state_folder_ends_the_job_rather_than_hiding_it(cluster):
    project = project_of(cluster, STAY)
    cluster.ddpctl("start", cwd=project, check=True)
    cluster.on("node2", f'rm -r "${{DDPCTL_HOME:-.ddpctl}}/jobs/{project.name}"')
    wait_until(lambda: not running(cluster, ""), "everything to end")
    assert status(cluster, project)["state"] == "stopped"

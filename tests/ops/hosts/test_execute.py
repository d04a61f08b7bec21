import signal

import pytest

from tests.support.waiting import wait_until


@pytest.mark.parametrize("python", ["python", "python3"])
def test_exec_runs_in_the_jobs_environment_and_folds_identical_output(ddpctl, cluster, project, python):
    code = (
        "import os, sys; print(sys.executable, os.environ['WHO'], os.environ['TOKEN'], os.getcwd()[-5:], sys.argv[1])"
    )

    result = ddpctl("exec", "--", python, "-c", code, "$(id) *", check=True)

    assert result.stdout == f"== node[1-3]\n{cluster.python} us *** {str(project)[-5:]} $(id) *\n"


def test_exec_shows_the_odd_host_and_exits_with_its_code(ddpctl, cluster):
    cluster.on(2, "touch odd")

    result = ddpctl("exec", "--json", "sh", "-c", "test ! -e ~/odd || { echo oh >&2; exit 7; }")

    assert result.returncode == 7
    assert result.json()["results"] == [
        {"hosts": ["node1", "node3"], "exit_code": 0, "output": ""},
        {"hosts": ["node2"], "exit_code": 7, "output": "oh\n"},
    ]


def test_an_interrupted_exec_ends_its_command(cluster, project):
    def sleeping():
        return [process for process in cluster.processes(3) if process.command == "sleep 601"]

    with cluster.popen("exec", "sh", "-c", "setsid sleep 601 & wait", cwd=project, env={"TOKEN": "x"}) as running:
        wait_until(sleeping, "the command")
        running.send_signal(signal.SIGINT)
        assert running.wait(60) == 130
    wait_until(lambda: not sleeping(), "the command to end")

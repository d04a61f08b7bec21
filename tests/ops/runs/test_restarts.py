import re

import pytest

from tests.support.lab import CHECKOUT
from tests.support.waiting import wait_until

EXAMPLE = CHECKOUT / "scripts/resume"


@pytest.mark.long
def test_the_example_resumes_to_the_weights_of_an_undisturbed_run_on_hosts_with_no_shared_disk(cluster):
    files = {name: (EXAMPLE / name).read_bytes() for name in ("train.py", "hosts.toml")}
    project = cluster.project(files)
    disturbed = cluster.ddpctl("run", "-H", "node1,node2", "--python", cluster.python, cwd=project, check=True)
    assert "rank 1 on node2 failed: restart 1 of 2" in disturbed.stdout and "and 1 restart" in disturbed.stderr
    assert "[node2:1] attempt 1 begins at step 100" in disturbed.stdout
    assert not (cluster.home(2) / f"ddpctl/{project.name}/out").exists()

    # On the example's own two local hosts.
    calm = cluster.ddpctl("run", "--python", cluster.python, "train.py", cwd=project, check=True)
    assert "attempt 1" not in calm.stdout, calm
    weights = [re.findall(r"final weights: (\w+)", result.stdout) for result in (disturbed, calm)]
    assert weights[0] == weights[1] != []


def test_restarts_run_out_with_the_last_attempts_cause_and_need_no_controller(cluster):
    script = """
        import os, sys, time
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        if os.environ["RANK"] == str(attempt):
            time.sleep(1)
            sys.exit(10 + attempt)
        time.sleep(600)
    """
    hosts = cluster.hosts_file('[job]\nscript = "train.py"\nmax_restarts = 2')
    project = cluster.project({"train.py": script, "hosts.toml": hosts})
    run = cluster.popen("run", cwd=project)
    assert "attempt 0" in run.stdout.readline()
    run.kill()
    run.communicate()
    wait_until(lambda: not any(cluster.processes(host) for host in cluster.hosts), "the job to give up")
    status = cluster.ddpctl("status", "--json", cwd=project).json()
    assert (status["state"], status["attempt"]) == ("failed", 2)
    assert (status["cause"]["host"], status["cause"]["exit_code"]) == ("node3", 12)

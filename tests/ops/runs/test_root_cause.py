"""Who is blamed when a real Gloo job fails."""

import textwrap

import pytest

from tests.support.clocks import shift_clock
from tests.support.jobs import ONE_THREAD

GLOO = """
import atexit, ctypes, datetime, os, sys, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
def fault():
{fault}
try:
    if dist.get_rank() == 1:
        fault()
    options = dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds={timeout})
    dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
finally:
    dist.destroy_process_group()
    if os.environ["RANK"] == "1" and {lingers}:
        time.sleep(600)
"""


def run(cluster, script, settings="", files=()):
    hosts = cluster.hosts_file(f'[job]\nscript = "train.py"\n{ONE_THREAD}{settings}')
    project = cluster.project({"train.py": script, "hosts.toml": hosts, **dict(files)})
    return project, cluster.ddpctl("run", "--json", cwd=project)


def gloo(fault, lingers=False, timeout=200):
    return GLOO.format(fault=textwrap.indent(fault, "    "), lingers=lingers, timeout=timeout)


def test_a_culprit_that_exits_after_its_victims_is_named_by_run_and_by_status(cluster):
    project, result = run(cluster, gloo("raise ValueError('batch has 0 rows')", lingers=True))
    cause = result.json()["cause"]
    assert (result.returncode, cause["host"], cause["rank"]) == (1, "node2", 1), result
    assert cause["victims"] and 'File "train.py", line 7, in fault' in cause["frames"]
    ending = result.stderr[result.stderr.rindex(f"{project.name} failed after") :]
    assert "ValueError: batch has 0 rows" in ending and len(ending.splitlines()) < 10
    status = cluster.ddpctl("status", cwd=project)
    assert status.returncode == 1 and ending in status.stdout


@pytest.mark.parametrize(
    ("fault", "code", "summary", "frame"),
    [
        ("ctypes.string_at(0)", 139, "killed by SIGSEGV", "line 7 in fault"),
        ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL", ""),
        ("os._exit(0)", 1, "it left early", ""),
        ("time.sleep(600)", 1, "it hung", "line 7 in fault"),
    ],
)
def test_a_rank_that_says_nothing_is_still_blamed(cluster, fault, code, summary, frame):
    _, result = run(cluster, gloo(fault, timeout=3 if summary == "it hung" else 200))
    cause = result.json()["cause"]
    assert (result.returncode, cause["host"], cause["rank"], cause["summary"]) == (code, "node2", 1, summary), result
    assert frame in "".join(cause["frames"])


def test_the_first_failure_is_found_though_its_hosts_clock_is_an_hour_ahead(make_cluster):
    skewed = make_cluster(2, shell="/bin/bash")
    shift_clock(skewed, 2, 3600)
    script = """
        import atexit, os, socket, time
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        print("clock", time.time())
        if os.environ["RANK"] == "0":
            socket.create_server(address).accept()
            raise KeyError("second")
        def linger():
            while True:
                time.sleep(0.5)
                socket.socket().connect_ex(address)
        atexit.register(linger)
        raise ValueError("first")
    """
    _, result = run(skewed, script)
    clocks = sorted(float(line.split()[-1]) for line in result.stderr.splitlines() if "] clock " in line)
    assert len(clocks) == 2 and clocks[1] - clocks[0] > 3000, result
    assert result.json()["cause"]["summary"] == "ValueError: first", result
    assert result.json()["duration"] < 1000


def test_a_file_that_the_sync_left_out_is_pointed_out(cluster):
    _, result = run(cluster, "open('data/x.csv')", files={".gitignore": "data/\n", "data/x.csv": "1"})
    assert 'add "data/x.csv" to [sync] include' in result.json()["cause"]["remedy"], result


@pytest.mark.parametrize(
    ("file", "remedy"), [("code.py", 'add "extra/" to [sync] include'), ("run.log", "install extra")]
)
def test_a_folder_that_the_sync_left_out_explains_a_missing_module_only_if_it_holds_code(cluster, file, remedy):
    _, result = run(cluster, "import extra", files={".gitignore": "extra/\n", f"extra/{file}": ""})
    assert remedy in result.json()["cause"]["remedy"], result

"""Under torchrun, ranks are logged, judged, restarted and stopped as in a direct launch."""

import json
from types import SimpleNamespace

import pytest

from launcher.host.supervisor.torchrun import SpawnServer
from tests.support.needs import need_module
from tests.support.planning import configure, plan
from tests.support.torchrun import SAY_RANK_AND_WAIT, assert_nothing_left, project, said, start, status

need_module("torch")
TWO = {"node1": "", "node2": ""}


@pytest.fixture(scope="module")
def cluster(make_cluster):
    return make_cluster(2)


def test_a_direct_launch_sets_what_torchrun_itself_sets(cluster):
    script = "import json, os; os.write(1, json.dumps(dict(os.environ)).encode() + b'\\n')"
    folder = cluster.project({"job.py": script, "hosts.toml": cluster.hosts_file("procs = 2", ["node1"])})
    ours = [json.loads(text) for *_, text in said(cluster.ddpctl("run", "job.py", cwd=folder, check=True))]
    command = f"{cluster.python} -m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    inherited = json.loads(cluster.on("node1", f"{cluster.python} ddpctl/{folder.name}/job.py").stdout)
    lines = cluster.on("node1", f"{command} ddpctl/{folder.name}/job.py").stdout.splitlines()
    theirs = sorted(map(json.loads, lines), key=lambda env: env["RANK"])

    own_to_a_run = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    for_its_agent = {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    for direct, real in zip(ours, theirs, strict=True):
        added = real.keys() - inherited.keys() - for_its_agent
        assert {"RANK", "ROLE_NAME", "OMP_NUM_THREADS"} <= added <= direct.keys()
        assert {name: direct[name] for name in added - own_to_a_run} == {n: real[n] for n in added - own_to_a_run}
        assert "TORCHELASTIC_USE_AGENT_STORE" not in direct


def test_status_stacks_and_stop_reach_the_ranks_and_their_children(cluster):
    script = """
        import signal, subprocess, sys
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    """.replace("\n    ", "\n")
    folder = project(cluster, {"node2": "procs = 2", "node1": ""}, script + SAY_RANK_AND_WAIT, "[torchrun]")
    start(cluster, folder, 3)
    try:
        now = status(cluster, folder)
        stacks = cluster.ddpctl("stacks", cwd=folder)
    finally:
        cluster.ddpctl("stop", cwd=folder, check=True)

    places = [("node2", 0), ("node2", 1), ("node1", 2)]
    assert now["state"] == "running"
    assert [(rank["host"], rank["rank"], rank["state"]) for rank in now["ranks"]] == [(*p, "running") for p in places]
    assert "ranks 0-2" in stacks.output and "job.py" in stacks.output
    assert_nothing_left(cluster)
    assert status(cluster, folder)["state"] == "stopped"
    logs = cluster.ddpctl("logs", cwd=folder)
    assert said(logs, "saved") == sorted((*place, "saved") for place in places)
    assert "SignalException" not in logs.stdout


def test_the_root_cause_is_the_rank_and_not_its_victim_or_torchrun(cluster):
    script = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            raise ValueError("batch has 0 rows")
        dist.barrier()
    """
    folder = project(cluster, TWO, script, "[torchrun]")
    result = cluster.ddpctl("run", cwd=folder)

    assert result.returncode == 1
    assert "rank 1 on node2" in result.stderr and "ValueError: batch has 0 rows" in result.stderr
    assert "ChildFailedError" not in result.output
    assert_nothing_left(cluster)


def test_a_failed_attempt_is_restarted_everywhere_and_the_last_exit_code_is_passed_on(cluster):
    script = """
        import os, socket, sys, time
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt, "of", os.environ["TORCHELASTIC_MAX_RESTARTS"])
        rank_0 = os.environ["MASTER_ADDR"], 7000 + attempt
        if os.environ["RANK"] == "0":
            has_printed = socket.create_server(rank_0)
            time.sleep(600)
        while socket.socket().connect_ex(rank_0):
            time.sleep(0.05)
        sys.exit(40 + attempt)
    """
    folder = project(cluster, TWO, script, "[torchrun]", job="max_restarts = 1")
    result = cluster.ddpctl("run", cwd=folder)

    assert result.returncode == 41, result
    assert said(result, "attempt") == [
        (host, rank, f"attempt {attempt} of 1") for rank, host in enumerate(TWO) for attempt in (0, 1)
    ]


def test_a_new_group_is_known_even_if_a_rank_that_missed_the_last_one_comes_first(tmp_path):
    text = '[hosts.a]\nprocs = 2\n[job]\nscript = "job.py"\n[torchrun]\nmin_hosts = 1'
    door, generations = SpawnServer(plan(configure(tmp_path, text))["a"]), []
    attempt = SimpleNamespace(generation=0, spawn=lambda *_: generations.append(attempt.generation))
    with door._server:
        for local_rank, world in ((0, 2), (1, 4), (0, 4), (1, 4)):
            door._spawn(attempt, {"LOCAL_RANK": str(local_rank), "WORLD_SIZE": str(world), "MASTER_PORT": "1"})
    assert generations == [0, 1, 1, 2]


def test_a_torchrun_that_cannot_start_is_named_as_the_cause(cluster):
    folder = project(cluster, {"node1": ""}, "", "[torchrun]\nconf = { read_timeout = -1 }")
    result = cluster.ddpctl("run", cwd=folder)

    assert result.returncode == 1
    assert "torchrun on node1" in result.stderr and "The read timeout must be a positive integer" in result.stderr

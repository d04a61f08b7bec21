import itertools
import json
import os
import sys

import pytest

from launcher.host.runs.stacks import HOOK_FOLDER
from tests.support.jobs import ONE_THREAD, REPORT, STAY, TRAIN, reports
from tests.support.needs import need_module


def test_weights_match_one_process_on_the_same_data(cluster):
    need_module("torch")
    import torch

    hosts = cluster.hosts_file('[job]\nscript = "train.py"')
    project = cluster.project({"train.py": TRAIN, "hosts.toml": hosts})
    arguments = ("--steps", "25", "--save", "weights.pt")

    result = cluster.ddpctl("run", "--", *arguments, cwd=project, check=True)

    for rank, host in enumerate(cluster.hosts):
        assert f"[{host}:{rank}] rank {rank} of 3 has 560 points" in result.stdout
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    alone["PYTHONPATH"] = HOOK_FOLDER  # or torch may abort as it exits
    cluster.run(sys.executable, "train.py", *arguments, cwd=project, env=alone, check=True)
    together = torch.load(cluster.home(1) / "ddpctl" / project.name / "weights.pt")
    torch.testing.assert_close(together, torch.load(project / "weights.pt"), rtol=1e-4, atol=1e-5)


def test_start_status_logs_and_stop_work_in_turn(cluster):
    script = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        print("ready")
        time.sleep(600)
    """
    project = cluster.project({"job.py": script, "hosts.toml": cluster.hosts_file('[job]\nscript = "job.py"')})

    started = cluster.ddpctl("start", "--json", cwd=project, check=True).json()
    status = cluster.ddpctl("--json", "status", cwd=project, check=True).json()
    with cluster.popen("logs", "-f", cwd=project) as following:
        lines = set(itertools.islice((line for line in following.stdout if line.endswith("ready\n")), 3))
        stopped = cluster.ddpctl("stop", "--json", cwd=project, check=True).json()
        assert following.wait(60) == 0

    assert started["state"] == status["state"] == "running"
    assert status["master"]["address"] == cluster.address(1)
    assert [(rank["rank"], rank["host"], rank["state"]) for rank in status["ranks"]] == [
        (rank, host, "running") for rank, host in enumerate(cluster.hosts)
    ]
    assert lines == {f"[{host}:{rank}] ready\n" for rank, host in enumerate(cluster.hosts)}
    assert stopped["was_running"]
    after = cluster.ddpctl("status", "--json", cwd=project)
    assert (after.returncode, after.json()["state"]) == (1, "stopped")
    assert not cluster.ddpctl("stop", "--json", cwd=project, check=True).json()["was_running"]


def test_the_controller_can_be_rank_0_with_unequal_counts_beside_it(cluster):
    hosts = f"""
        [hosts.here]
        ssh = "local"
        [hosts.node2]
        procs = 2
        [defaults]
        python = {json.dumps(cluster.python)}
        {ONE_THREAD}
    """
    project = cluster.project({"train.py": TRAIN, "hosts.toml": hosts})

    result = cluster.ddpctl("run", "train.py", "--steps", "1", cwd=project, check=True)

    for tag in ("[here:0] rank 0", "[node2:1] rank 1", "[node2:2] rank 2"):
        assert f"{tag} of 3" in result.stdout


def test_hosts_on_the_command_line_need_no_file_and_the_script_keeps_its_options(cluster):
    project = cluster.project({"job.py": REPORT})

    ranks = reports(cluster.ddpctl("run", "-H", "node3,node1", "job.py", "--json", "-H", "--help", cwd=project))

    assert [(ranks[rank]["host"], ranks[rank]["argv"]) for rank in (0, 1)] == [
        (host, ["job.py", "--json", "-H", "--help"]) for host in ("node3", "node1")
    ]
    assert len({(rank["env"]["MASTER_ADDR"], rank["env"]["MASTER_PORT"]) for rank in ranks.values()}) == 1


def test_each_host_has_its_own_settings(cluster):
    hosts = """
        [hosts.node1]
        env = { WHO = "first", GLOO_SOCKET_IFNAME = "" }
        devices = [2, 3]
        [hosts.node2]
        workdir = "else where"
        script = "worker.py"
        args = ["--own"]
        python = "/usr/bin/python3"
        env = { GLOO_SOCKET_IFNAME = "lo" }
        [job]
        script = "job.py"
        args = ["--epochs", 3]
        env = { WHO = "any" }
    """
    project = cluster.project({"job.py": REPORT, "worker.py": REPORT, "hosts.toml": hosts})

    ranks = reports(cluster.ddpctl("run", cwd=project))

    assert [ranks[rank]["host"] for rank in range(3)] == ["node1", "node1", "node2"]
    assert [ranks[rank]["env"]["LOCAL_RANK"] for rank in range(3)] == ["0", "1", "0"]
    first, last = ranks[0], ranks[2]
    assert (first["argv"], last["argv"]) == (["job.py", "--epochs", "3"], ["worker.py", "--own"])
    assert (first["env"]["WHO"], last["env"]["WHO"]) == ("first", "any")
    assert first["env"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert "GLOO_SOCKET_IFNAME" not in first["env"]
    assert last["env"]["GLOO_SOCKET_IFNAME"] == "lo"
    assert last["cwd"].endswith("/else where")
    assert last["python"] == "/usr/bin/python3"


def test_rank_0_is_spawned_before_the_others(cluster):
    project = cluster.project({"job.py": "", "hosts.toml": cluster.hosts_file('[job]\nscript = "job.py"')})
    cluster.ddpctl("run", cwd=project, check=True)

    def events(host):
        (journal,) = cluster.home(host).glob(f".ddpctl/jobs/{project.name}/*/runs/*/events.jsonl")
        by_kind = {entry["event"]: entry for entry in map(json.loads, journal.read_text().splitlines())}
        return by_kind["spawned"]["time"] - by_kind["attempted"]["clock_offset"]  # the hosts share one real clock

    assert events(1) < min(events(2), events(3))


def test_the_hosts_file_is_found_from_a_folder_below_it(cluster):
    project = cluster.project({"src/job.py": REPORT, "hosts.toml": cluster.hosts_file(hosts=["node1"])})

    assert reports(cluster.ddpctl("run", "job.py", cwd=project / "src"))[0]["argv"] == ["src/job.py"]


@pytest.mark.parametrize("program", ['module = "package.job"', 'command = ["./job.sh"]'])
def test_a_module_or_a_command_runs_too(cluster, program):
    files = {"package/job.py": REPORT, "job.sh": "#!/bin/sh\nexec python package/job.py\n"}
    project = cluster.project({**files, "hosts.toml": cluster.hosts_file(f"[job]\n{program}")})
    os.chmod(project / "job.sh", 0o755)

    assert len(cluster.ddpctl("plan", "--json", cwd=project, check=True).json()["ranks"]) == 3
    ranks = reports(cluster.ddpctl("run", cwd=project))
    assert {os.path.dirname(rank["python"]) for rank in ranks.values()} == {os.path.dirname(cluster.python)}


def test_plan_says_what_a_run_then_does_and_changes_nothing(cluster):
    hosts = cluster.hosts_file('[job]\nscript = "job.py"\nsecrets = ["TOKEN"]')
    project = cluster.project({"job.py": REPORT, "hosts.toml": hosts})
    secret = {"TOKEN": "hunter2-hunter2"}

    plan = cluster.ddpctl("plan", "--json", cwd=project, env=secret, check=True)
    text = cluster.ddpctl("plan", cwd=project, env=secret, check=True).stdout

    assert not (cluster.home(1) / "ddpctl" / project.name).exists()
    assert cluster.ddpctl("status", "--json", cwd=project).json()["state"] == "none"
    assert "hunter2" not in plan.output + text
    assert f"rank 2: {cluster.python} job.py" in text
    ranks = reports(cluster.ddpctl("run", cwd=project, env=secret))
    for planned in plan.json()["ranks"]:
        real = ranks[planned["rank"]]
        assert [real["python"], *real["argv"]] == planned["command"]
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            assert real["env"][name] == planned["env"][name]


def test_a_live_run_is_refused_unless_it_is_to_be_replaced(cluster):
    project = cluster.project({"job.py": STAY, "hosts.toml": cluster.hosts_file('[job]\nscript = "job.py"')})
    first = cluster.ddpctl("start", "--json", cwd=project, check=True).json()
    (project / "job.py").write_text("print('the second version')")

    refused = cluster.ddpctl("start", cwd=project)

    assert refused.returncode == 3
    assert "already running" in refused.stderr and "--replace" in refused.stderr
    assert "second" not in (cluster.home(2) / "ddpctl" / project.name / "job.py").read_text()
    assert cluster.ddpctl("status", "--json", cwd=project, check=True).json()["run"] == first["run"]
    assert cluster.ddpctl("plan", cwd=project).returncode == 0
    assert cluster.ddpctl("run", "--replace", cwd=project, check=True).stdout.count("the second version") == 3


def test_test_runs_a_real_all_reduce_for_a_job_with_no_api(cluster):
    project = cluster.project({"hosts.toml": cluster.hosts_file(ONE_THREAD)})

    result = cluster.ddpctl("test", "--json", cwd=project, check=True).json()

    (measurement,) = result["measurements"]
    assert result["ok"] and measurement["ok"]
    assert measurement["value"]["ranks"] == 3
    assert measurement["value"]["bytes"] >= 4 * 2**20
    assert cluster.ddpctl("status", "--json", cwd=project).json()["state"] == "none"


def test_demo_trains_on_two_local_hosts(cluster):
    result = cluster.ddpctl("demo", check=True)

    assert "[left:0] step 100" in result.stdout and "[right:1] step 100" in result.stdout
    assert "ddpctl-demo succeeded" in result.stderr

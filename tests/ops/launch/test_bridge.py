"""Unmodified scripts on hosts that Gloo cannot join."""

import re

import pytest

from tests.support.bridge import TRAIN, assert_trained_as_one_process
from tests.support.jobs import ONE_THREAD, REPORT, reports
from tests.support.lab import CHECKOUT
from tests.support.setups import doctor, errors, firewall, measured
from tests.support.waiting import wait_until

PORT = "bridge_port = 29400\n"
NOTICE = "collectives go through the bridge, because the hosts do not reach each other on all ports"

UNEVEN = """
    import os, pathlib, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    if (rank, attempt) == (1, "0"):
        raise ValueError("the first attempt fails")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (1 + rank))
    while not pathlib.Path("fail").exists():
        time.sleep(0.5 * rank)
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    raise ValueError("batch has 0 rows")
"""

# As in many tutorials, it names an address at which its ranks could not meet.
SUM = """
    import os, torch, torch.distributed as dist
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    print("sum", total.item(), type(dist.group.WORLD).__name__)
"""

SAVE = """
    import os, pathlib, subprocess
    pathlib.Path("saves").mkdir(exist_ok=True)
    pathlib.Path("saves", os.environ["RANK"]).write_bytes(os.environ["RANK"].encode() * 3_000_000)
    print(subprocess.check_output(["ss", "-Hltn"], text=True))
"""


@pytest.fixture(scope="module")
def walled(make_cluster):
    cluster = make_cluster(3)
    for host in cluster.hosts:
        firewall(cluster, host, "tcp dport { 22, 29400 } accept", "iif eth0 drop")
    return cluster


@pytest.fixture(scope="module")
def hidden(make_cluster):
    """Only node2 can be dialled."""
    cluster = make_cluster(3)
    for host in (1, 3):
        firewall(cluster, host, "iif eth0 meta l4proto tcp reject with tcp reset")
    return cluster


def exposed(listing):
    """The lines of `ss -Hltn` for ports that other hosts could dial, but for SSH's."""
    return [line for line in listing.splitlines() if "LISTEN" in line and not re.search(r"127\.0\.0\.1:|:22 ", line)]


def project_of(cluster, script, job, defaults="", hosts=None):
    text = cluster.hosts_file(f'{defaults}\n[job]\nscript = "job.py"\n{ONE_THREAD}{job}', hosts)
    return cluster.project({"job.py": script, "hosts.toml": text})


def test_six_ranks_train_through_firewalls_that_admit_only_ssh_and_the_bridges_port(walled):
    result = walled.ddpctl("run", "job.py", "nccl", cwd=project_of(walled, TRAIN, PORT, "procs = 2"), timeout=280)
    assert_trained_as_one_process(result, 6)
    assert result.stderr.count(NOTICE) == 1


def test_plan_shows_the_gates_and_islands_but_not_the_key(walled):
    result = walled.ddpctl("plan", "--json", "--verbose", cwd=project_of(walled, TRAIN, PORT, "procs = 2"), check=True)
    bridge = result.json()["bridge"]
    assert bridge["gates"] == {host: {"address": walled.address(host), "port": 29400} for host in walled.hosts}
    assert bridge["islands"] == [[0, 1], [2, 3], [4, 5]] and "PRIVATE KEY" not in result.output


def test_a_port_that_is_closed_everywhere_is_refused_by_number(walled):
    result = walled.ddpctl("start", cwd=project_of(walled, TRAIN, "bridge_port = 29401"))
    assert result.returncode == 3 and "cannot reach bridge_port 29401" in result.stderr, result


def test_doctor_offers_one_port_to_hosts_that_have_named_none(walled):
    report = doctor(walled, project_of(walled, TRAIN, "", hosts=["node1", "node2"]))
    assert any("name it as bridge_port" in found["remedy"] for found in errors(report)), report


@pytest.mark.long
def test_doctor_passes_hosts_that_the_bridge_joins(walled):
    report = doctor(walled, project_of(walled, TRAIN, PORT, hosts=["node1", "node2"]))
    assert errors(report) == [] and measured(report, "bridge")["detail"].startswith(f"{NOTICE}; it uses port ")
    assert measured(report, "all-reduce (bridge)")["ok"]


@pytest.mark.long
@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_frameworks_example_runs_unchanged(walled, framework):
    script = (CHECKOUT / "scripts" / framework / "train.py").read_text()
    size = "env = { PL_TRAINER_NUM_NODES = 2, PL_TRAINER_DEVICES = 1 }"
    result = walled.ddpctl("run", cwd=project_of(walled, script, PORT, size, ["node1", "node2"]), timeout=280)
    assert result.returncode == 0 and NOTICE in result.stderr, result
    # The ranks start from random weights, so they end alike only if they trained together.
    first, second = re.findall(r"of 2: 30 batches an epoch, weights within (\S+)", result.stdout)
    assert first == second and float(first) < 0.01


def test_a_job_that_works_natively_is_untouched(make_cluster):
    cluster = make_cluster(2)
    plan = cluster.ddpctl("plan", "--json", cwd=project_of(cluster, TRAIN, PORT), check=True).json()
    assert plan["bridge"] is None and not any("bridge" in rank["env"].get("DDPCTL_HOOKS", "") for rank in plan["ranks"])


def test_a_first_host_that_cannot_be_dialled_restarts_reports_drift_and_a_straggler_and_names_the_cause(hidden):
    cluster, hosts = hidden, ["node1", "node2"]
    project = project_of(cluster, UNEVEN, "max_restarts = 1", hosts=hosts)

    def ddpctl(*words, **options):
        return cluster.ddpctl(*words, cwd=project, **options)

    def notes_of_the_second_attempt():
        status = ddpctl("status", "--json").json()
        assert status["state"] != "failed", ddpctl("logs")
        return status["attempt"] == 1 and len(status["notes"]) == 2 and sorted(status["notes"])

    try:
        assert "node1 cannot be dialled, and will dial out" in ddpctl("start", check=True).stderr
        pace, drift = wait_until(notes_of_the_second_attempt, "both notes", 240)
        assert re.fullmatch(r"rank 1 on node2 kept the others waiting for \d+ s of the last \d+ s", pace)
        assert "weights of rank 1 on node2 differ from rank 0's by up to" in drift
        listening = [exposed(cluster.on(host, "ss -Hltn").stdout) for host in hosts]
        assert list(map(len, listening)) == [0, 1], listening
        cluster.on(2, f"touch ddpctl/{project.name}/fail")
        cause = wait_until(lambda: ddpctl("status", "--json").json()["cause"], "the end", 120)
        assert (cause["rank"], cause["summary"]) == (1, "ValueError: batch has 0 rows")
    finally:
        ddpctl("stop")


def test_shared_files_go_through_the_gates_even_between_hosts_that_cannot_be_dialled(hidden):
    project = project_of(hidden, SAVE, f'{PORT}collectives = "bridge"\nshared = ["saves"]')
    result = hidden.ddpctl("run", cwd=project, check=True)
    for host in hidden.hosts:
        saves = hidden.home(host) / "ddpctl" / project.name / "saves"
        assert [(saves / rank).read_text() for rank in "012"] == [rank * 3_000_000 for rank in "012"]
    (gate,) = exposed(result.stdout)
    assert gate.startswith("[node2:1]") and ":29400" in gate


@pytest.mark.parametrize("job", [PORT, 'collectives = "bridge"'])
def test_push_sends_each_host_its_copy_where_the_relay_is_blocked_or_unwanted(hidden, job):
    project = project_of(hidden, "#" * 1_000_000, job)
    result = hidden.ddpctl("push", "job.py", cwd=project, check=True)
    assert "3.0 MB left this machine" in result.stderr
    assert ("each host gets its copy from this machine" in result.stderr) is (job == PORT)


def test_a_queued_run_is_placed_and_trains_through_the_one_port(walled):
    result = walled.ddpctl("run", "--gpus", "2", "--wait", cwd=project_of(walled, SUM, PORT), check=True)
    assert result.stdout.count("sum 2.0 Group") == 2 and NOTICE in result.stderr, result


def test_a_run_is_placed_by_the_first_host_that_can_be_dialled_and_keeps_the_order_of_its_ranks(hidden):
    project = project_of(hidden, REPORT, 'collectives = "bridge"')
    ranks = reports(hidden.ddpctl("run", "--wait", cwd=project))
    assert [ranks[rank]["host"] for rank in range(3)] == hidden.hosts
    refused = hidden.ddpctl("run", "--gpus", "2", cwd=project)
    assert refused.returncode == 3 and "no host that relays" in refused.stderr, refused


def test_hosts_that_a_queued_run_does_not_take_get_its_shared_files_through_the_gates(hidden):
    project = project_of(hidden, SAVE, 'collectives = "bridge"\nshared = ["saves"]')
    hidden.ddpctl("run", "--gpus", "1", cwd=project, check=True)
    assert all((hidden.home(host) / "ddpctl" / project.name / "saves/0").exists() for host in hidden.hosts)


def test_trials_share_a_host_that_has_one_port_and_use_gloo_there(hidden):
    project = project_of(hidden, SUM, f'{PORT}collectives = "bridge"', "procs = 2", ["node1", "node2"])
    hidden.ddpctl("sweep", "--set", "n=1,2,3", "job.py", "{n}", cwd=project, check=True)
    hidden.ddpctl("wait", cwd=project, check=True)
    assert hidden.ddpctl("logs", cwd=project).stdout.count("sum 1.0 ProcessGroup") == 3

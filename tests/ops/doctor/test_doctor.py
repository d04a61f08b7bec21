import re

import pytest

from tests.support import setups
from tests.support.setups import doctor, errors, finding, measured, plain_project
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def healthy(cluster):
    return doctor(cluster, cluster.project({}), "-H", "node[1-3]", "--python", cluster.python)


def test_a_healthy_cluster_has_no_error_and_passes_every_check(healthy):
    assert errors(healthy) == []
    names = ["login", "hosts", "network", "paths", "detached process", "all-reduce (gloo)"]
    assert [(each["name"], each["ok"]) for each in healthy["measurements"]] == [(name, True) for name in names]
    assert measured(healthy, "all-reduce (gloo)")["value"]["ranks"] == 3


def test_every_ordered_pair_has_a_latency_and_a_rate(healthy, cluster):
    paths = measured(healthy, "paths")["value"]
    assert {(p["from"], p["to"]) for p in paths} == {(a, b) for a in cluster.hosts for b in cluster.hosts if a != b}
    assert all(path["round_trip"] > 0 and path["bytes_per_second"] > 0 for path in paths)


def test_each_host_reports_its_python_torch_space_and_clock(healthy, cluster):
    for row in measured(healthy, "hosts")["value"]:
        assert row["python"]["path"] == cluster.python
        assert row["torch"].startswith("2.")
        assert min(row["disk_free_bytes"], row["shm_bytes"], row["open_files"], row["memory_bytes"]) > 0
        assert abs(row["clock"]) < 30


def test_identical_hosts_share_a_line_above_the_matrix(cluster):
    result = cluster.ddpctl("doctor", cwd=plain_project(cluster), check=True)
    assert re.search(r"^node\[1-3\] +Linux", result.stdout, re.MULTILINE)
    assert re.search(r"^node2 +[\d.]+ [MG]bit/s, [\d.]+ ms +- +[\d.]+ [MG]bit/s", result.stdout, re.MULTILINE)
    assert "node[1-3]: its Python has no torch, so no all-reduce was tried" in result.stdout


def test_the_matrix_shows_the_rate_of_a_slow_link(make_cluster):
    cluster = make_cluster(2, fast_link=True)
    setups.throttle(cluster, "bridge0", "4mbit")
    paths = measured(doctor(cluster, plain_project(cluster, 'network = "bridge0"')), "paths")["value"]
    assert [0 < path["bytes_per_second"] * 8 < 10e6 for path in paths] == [True, True]


def test_a_running_job_is_left_alone_and_its_pinned_port_is_no_fault(cluster):
    script = """
        import os, socket, time
        if os.environ["RANK"] == "0":
            server = socket.create_server(("", 29777))
            print("listening")
            server.accept()
            raise SystemExit("something dialled the job")
        time.sleep(600)
    """
    text = cluster.hosts_file('[job]\nscript = "job.py"\nmaster_port = 29777', hosts=["node1", "node2"])
    project = cluster.project({"hosts.toml": text, "job.py": script})
    with cluster.popen("run", cwd=project) as run:
        try:
            wait_until(lambda: "listening" in run.stdout.readline(), "rank 0 to listen")
            before = cluster.ddpctl("status", "--json", cwd=project).json()
            report = doctor(cluster, project)
            after = cluster.ddpctl("status", "--json", cwd=project).json()
        finally:
            cluster.ddpctl("stop", cwd=project, check=True)
    assert errors(report) == []
    assert measured(report, "all-reduce (gloo)")["ok"]
    assert (after["state"], after["run"]) == ("running", before["run"])
    assert after["ranks"][0]["pid"] == before["ranks"][0]["pid"]


def test_a_host_that_is_cut_off_is_named_and_the_others_are_still_checked(make_cluster):
    cluster = make_cluster(3)
    cluster.lab.cut(1)
    report = doctor(cluster, plain_project(cluster))
    assert [each["hosts"] for each in errors(report)] == [["node1"]]
    assert measured(report, "login")["value"] == {"node1": False, "node2": True, "node3": True}
    assert measured(report, "paths")["detail"] == "2 of 2 ordered pairs"


def test_a_host_whose_login_is_slow_is_checked_with_the_rest(make_cluster):
    cluster = make_cluster(2)
    setups.at_login(cluster, 2, "[ -e slept ] || { touch slept; sleep 4; }")
    report = doctor(cluster, plain_project(cluster))
    assert errors(report) == []
    assert measured(report, "paths")["detail"] == "2 of 2 ordered pairs"


def test_a_host_that_ends_detached_processes_at_logout_is_named(make_cluster):
    cluster = make_cluster(2)
    # As logind does with a session's cgroup, but by a variable that only this session's processes have.
    reaper = """
        while kill -0 $1 2>/dev/null; do sleep 0.02; done
        for file in $(grep -lzx SESSION=$1 /proc/[0-9]*/environ); do pid=${file#/proc/}; kill -9 ${pid%/*}; done
        touch reaped
    """
    (cluster.home(2) / "reaper").write_text(reaper)
    wait = "[ ! -e armed ] || until [ -e reaped ]; do sleep 0.02; done; touch armed"
    setups.at_login(cluster, 2, f"{wait}; setsid sh reaper $$ >/dev/null 2>&1 </dev/null & export SESSION=$$")
    found = finding(doctor(cluster, plain_project(cluster)), "a detached process dies when its SSH session ends")
    assert (found["hosts"], found["severity"]) == (["node2"], "error")


def test_a_missing_script_secret_and_python_are_all_named_at_once(cluster):
    hosts = '[hosts.node1]\n[hosts.node2]\npython = "/nowhere/python"'
    project = plain_project(cluster, hosts=hosts, job='secrets = ["NOT_SET_HERE"]')
    (project / "job.py").unlink()
    report = doctor(cluster, project)
    assert finding(report, "/nowhere/python does not exist")["hosts"] == ["node2"]
    assert finding(report, "NOT_SET_HERE")["severity"] == "error"
    assert finding(report, "there is no job.py")["severity"] == "error"


def test_an_environment_that_is_not_built_yet_is_no_error_and_stays_unbuilt(cluster):
    files = {"requirements.txt": "torch"}
    project = plain_project(cluster, script="import torch", job='requirements = "requirements.txt"', files=files)
    report = doctor(cluster, project)
    assert errors(report) == []
    assert finding(report, "not set up yet")["hosts"] == cluster.hosts
    assert not (cluster.home(1) / "ddpctl" / project.name).exists()


def test_one_local_host_needs_no_network(cluster):
    report = doctor(cluster, plain_project(cluster, hosts='hosts = ["local"]'))
    assert errors(report) == []
    assert measured(report, "network")["detail"] == "lo: 127.0.0.1"
    assert measured(report, "detached process")["ok"]

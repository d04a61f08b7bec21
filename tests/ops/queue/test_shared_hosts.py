"""Two users on three hosts with two stand-in GPUs each."""

import json
import random
import re
import subprocess

import pytest

from tests.support.gpus import OTHER_USER, add_gpus, hosts_file
from tests.support.jobs import REPORT, STAY, reports
from tests.support.queue import HOLD
from tests.support.waiting import wait_until

# A rank fails if its GPU is in use. It stays until all ranks of its run have their GPUs.
WORK = """
    import json, os, socket, sys, time
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
    os.mkdir(f"/tmp/gpus/taken{gpu}")
    with open(f"/tmp/gpus/log-{os.getuid()}", "a") as log:
        print(json.dumps([time.monotonic(), socket.gethostname() + gpu, VERSION, *map(int, sys.argv[1:])]), file=log)
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        server = socket.create_server(address)
        peers = [server.accept() for _ in range(int(os.environ["WORLD_SIZE"]) - 1)]
    else:
        while (link := socket.socket()).connect_ex(address):
            time.sleep(0.05)
        link.recv(1)
    os.rmdir(f"/tmp/gpus/taken{gpu}")
"""


@pytest.fixture(scope="module")
def cluster(make_cluster):
    return add_gpus(make_cluster(3))


def project_of(cluster, user=None, defaults="", **scripts):
    files = {f"{name}.py": text for name, text in scripts.items()}
    return cluster.project({"hosts.toml": hosts_file(cluster, user, defaults), **files})


def jobs_of(cluster, project, prefix):
    listed = cluster.ddpctl("jobs", "--json", cwd=project, check=True).json()["jobs"]
    return [job for job in listed if job["job"].startswith(prefix)]


@pytest.mark.parametrize(("runs", "trials"), [(8, 46), pytest.param(80, 10, marks=pytest.mark.long)])
def test_a_hundred_runs_and_trials_of_two_users_finish_in_order_with_no_controller(cluster, runs, trials):
    # Each user's jobs share one workdir, so only a run's own copy can keep its code.
    projects = [project_of(cluster, user, 'workdir = "~/shared"', hold=HOLD) for user in (None, OTHER_USER)]
    chance, prefix, gate = random.Random(runs), f"mix{runs}-", f"/tmp/go{runs}"
    cluster.ddpctl("start", "--name", f"gate{runs}", "hold.py", gate, cwd=projects[0], check=True)
    sweeps, expected, controllers = {2: 1, runs - 1: 2}, [], []
    for number in range(runs + 2):
        project, gpus = projects[number % 2], sweeps.get(number) or chance.choice([1, 1, 2, 3, 4, 6])
        (project / "work.py").write_text(f"VERSION = {number}\nif True:{WORK}")
        words = ("--name", f"{prefix}{number}", "--gpus", gpus, "work.py", number)
        if number in sweeps:
            values = "trial=" + ",".join(map(str, range(trials)))
            cluster.ddpctl("sweep", "--set", values, *words, "{trial}", cwd=project, check=True)
        else:
            controllers.append(cluster.popen("run", "--wait", *words, 0, cwd=project))
            assert any(line.startswith("queued: ") for line in controllers[-1].stderr)
            controllers[-1].kill()
            controllers[-1].communicate()
        expected += [(number, trial) for trial in range(trials if number in sweeps else 1) for _ in range(gpus)]
    queue = cluster.ddpctl("top", "--json", cwd=projects[1]).json()["queue"]
    assert [each["job"] for each in queue] == [f"{prefix}{number}" for number in range(runs + 2)]

    for host in cluster.hosts:
        cluster.on(host, f"touch {gate}")

    def all_have_ended():
        return not any("host.supervisor" in p.command for host in cluster.hosts for p in cluster.processes(host))

    wait_until(all_have_ended, "the queue to drain", timeout=600, interval=0.5)
    jobs = [job for project in projects for job in jobs_of(cluster, project, prefix)]
    assert [(job["job"], job["cause"]) for job in jobs if job["state"] != "succeeded"] == []
    assert sum(len(job["trials"]) or 1 for job in jobs) == 100
    logs = (cluster.on(host, "cat /tmp/gpus/log-*; rm /tmp/gpus/log-*", root=True).stdout for host in cluster.hosts)
    starts = sorted(json.loads(line) for log in logs for line in log.splitlines())
    assert all(version == number for _, _, version, number, _ in starts)
    assert sorted((number, trial) for *_, number, trial in starts) == expected
    for gpu in {start[1] for start in starts}:
        served = [number for _, own, _, number, _ in starts if own == gpu]
        assert served == sorted(served)
    assert not any(cluster.on(host, "ls /tmp | grep ddpctl-claim", check=False).stdout for host in cluster.hosts)


def test_a_gpu_that_a_stranger_uses_is_named_passed_over_and_waited_for(cluster):
    project, pipes = project_of(cluster, OTHER_USER, job=REPORT), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(cluster.command_on(1, "sh", "-c", ": > /tmp/gpus/0.$$; echo; exec cat"), **pipes) as stranger:
        stranger.stdout.readline()

        plain = cluster.ddpctl("run", "job.py", cwd=project, check=True)
        assert re.search(r"warning: node1: GPU 0 is in use by pid \d+ \(cat\) of user1", plain.stderr), plain
        (rank,) = reports(cluster.ddpctl("run", "--gpus", 1, "job.py", cwd=project)).values()
        assert (rank["host"], rank["env"]["CUDA_VISIBLE_DEVICES"]) == ("node1", "1")
        (user,) = cluster.ddpctl("top", "--json", cwd=project).json()["hosts"][0]["gpus"][0]["users"]
        assert (user["user"], user["command"]) == ("user1", "cat")
        assert "is queued" in cluster.ddpctl("start", "--gpus", 6, "--wait", "job.py", cwd=project).stderr
        wait_until(lambda: "(cat) of user1" in cluster.ddpctl("status", cwd=project).output, "node1's reason")

    followed = cluster.ddpctl("logs", "-f", cwd=project, check=True)
    assert len(reports(followed)) == 6


def test_a_reboot_releases_another_users_claim(cluster):
    own, other = project_of(cluster, job=STAY), project_of(cluster, OTHER_USER, job=REPORT)
    cluster.ddpctl("start", "-H", "node3", "job.py", cwd=own, check=True)
    refused = cluster.ddpctl("run", "-H", "node3", "--gpus", 1, "job.py", cwd=other)
    assert refused.returncode == 3 and f"GPU 0-1 is in use by job {own.name} of user3" in refused.stderr, refused

    cluster.lab.reboot(3)

    assert len(reports(cluster.ddpctl("run", "-H", "node3", "--gpus", 2, "job.py", cwd=other))) == 2
    cluster.on(3, "rm /tmp/ddpctl-claim-*")


def test_pull_watch_fetches_a_runs_outputs_until_its_end_and_forward_reaches_its_port(cluster):
    script = """
        import http.server, os
        os.chdir(os.environ["DDPCTL_OUT"])
        open("first", "w").write("1")
        server = http.server.HTTPServer(("127.0.0.1", 6006), http.server.SimpleHTTPRequestHandler)
        print("listening")
        server.handle_request()
        open("last", "w").write("2")
    """
    project = project_of(cluster, job=script)
    with cluster.popen("run", "-H", "node2", "--gpus", 1, "job.py", cwd=project) as job:
        assert "listening" in job.stdout.readline()
        with cluster.popen("pull", "--watch", "--json", cwd=project) as puller:
            assert json.loads(puller.stdout.readline())["pulled"][0]["fetched"] == 1
            with cluster.popen("forward", 6006, "--port", 7000, cwd=project) as forward:
                url = forward.stdout.readline().strip()
                program = f"import urllib.request as web; print(web.urlopen('{url}/first').read())"
                fetched = cluster.run(cluster.python, "-c", program, env={"no_proxy": "*"})
                forward.kill()
            assert (url, fetched.stdout) == ("http://127.0.0.1:7000", "b'1'\n"), fetched
            assert (job.wait(60), puller.wait(60)) == (0, 0)
    (folder,) = project.glob("pulled/node2/ddpctl-out/0001-*")
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"first": "1", "last": "2"}


COUNT = """
    import os, pathlib
    path = pathlib.Path("saved/count.txt")
    count = int(path.read_text()) + 1 if path.exists() else 1
    path.parent.mkdir(exist_ok=True)
    path.write_text(str(count))
    print("count", count)
    raise SystemExit(count == 1)
"""


def test_a_queued_run_restarts_and_resumes_from_a_shared_path_on_a_host_that_it_does_not_take(cluster):
    settings = 'workdir = "~/resumed"\n[job]\nshared = ["saved"]\nmax_restarts = 1'
    project = project_of(cluster, defaults=settings, job=COUNT)

    first = cluster.ddpctl("run", "-H", "node3", "--gpus", 1, "--wait", "job.py", cwd=project, check=True)
    second = cluster.ddpctl("run", "--gpus", 1, "--wait", "job.py", cwd=project, check=True)

    assert re.findall(r"\[(\w+):0\] count (\d)", first.stdout + second.stdout) == [
        ("node3", "1"),
        ("node3", "2"),
        ("node1", "3"),
    ]
    assert [cluster.on(host, "cat resumed/saved/count.txt").stdout for host in cluster.hosts] == ["3"] * 3


def test_a_script_that_starts_torchrun_gets_all_gpus_and_is_told_of_the_hosts_that_were_chosen(cluster):
    script = "torchrun() { echo is $PET_NODE_RANK $PET_NNODES $CUDA_VISIBLE_DEVICES $PET_MASTER_PORT $MASTER_PORT; }\n"
    project = cluster.project({"hosts.toml": hosts_file(cluster), "go.sh": f"{script}torchrun train.py\n"})

    for words, hosts in (("--gpus 4", 2), ("--wait", 3)):
        result = cluster.ddpctl("run", *words.split(), "sh", "go.sh", cwd=project, check=True)
        told = sorted(line.split()[2:] for line in result.stdout.splitlines())
        assert [words[:3] for words in told] == [[str(node), str(hosts), "0,1"] for node in range(hosts)], result
        assert len({port for words in told for port in words[3:]}) == 1


def test_wait_refuses_more_ranks_than_gpus_and_a_sweep_leaves_a_host_that_is_too_small(cluster):
    project = project_of(cluster, job=REPORT)
    refused = cluster.ddpctl("run", "--wait", "--procs", 3, "job.py", cwd=project)
    assert refused.returncode == 3 and "3 ranks and 2 GPUs" in refused.stderr, refused

    text = (project / "hosts.toml").read_text()
    (project / "hosts.toml").write_text(text.replace("[hosts.node1]", "[hosts.node1]\ndevices = [0]"))
    cluster.ddpctl("sweep", "--gpus", 2, "--set", "n=1", "job.py", "{n}", cwd=project, check=True)
    status = cluster.ddpctl("wait", "--json", cwd=project, check=True).json()
    assert [host["name"] for host in status["hosts"]] == ["node2", "node3"]

"""The verbs, against a real control plane and the stand-in kubelet."""

import json
import os
import random
import re
import shutil
import signal

from tests.support import processes
from tests.support.kubepod import BREAK_STREAMS, IMAGE
from tests.support.lab import CHECKOUT
from tests.support.waiting import wait_until

ODD = ["$(NODE_RANK)", "$$(HOME)", "$", "${local_rank}", "--nnodes", "--", "", "a 'b' \"c\"\n é 😀", "1e4"]
SECRET = "s3cret-$(NODE_RANK)-$$"


def lines_of(output, tag):
    return [line.partition("] ")[2] for line in output.splitlines() if line.startswith(f"[{tag}] ")]


def names(kube, kinds):
    return {item["metadata"]["name"] for item in kube.get(kinds)}


def first_process(kube, project, index):
    """Of a pod, as this machine numbers it."""
    (pod,) = kube.get("pods", f"--selector=job-name={project.name},batch.kubernetes.io/job-completion-index={index}")
    running = kube.cluster.processes(pod["spec"]["nodeName"])
    return next(process for process in running if process.command.startswith("python3 /ddpctl/lib/runtime.zip pod"))


def start_until(kube, project, text):
    """A `run` that has printed `text` for both pods."""
    run = kube.popen("run", cwd=project)
    read_until(run, text)
    return run


def read_until(run, text):
    for _ in range(2):
        assert any(text in line for line in iter(run.stdout.readline, "")), run.stderr.read()


def test_the_printed_manifests_run_a_gloo_job_through_kubectl_apply(kube, tmp_path):
    project = shutil.copytree(CHECKOUT / "scripts/kubernetes/smoke", tmp_path / "smoke")
    hosts = project / "hosts.toml"
    hosts.write_text(re.sub(r'image = ".*"', f'image = "{IMAGE}"', hosts.read_text()))
    kube.kubectl("apply", "-f", "-", input=kube.ddpctl("plan", cwd=project, check=True).stdout)
    wait_until(lambda: any(pod["status"]["phase"] == "Running" for pod in kube.get("pods")), interval=0.3)
    followed = kube.ddpctl("logs", "-f", cwd=project, check=True).stdout
    assert "[smoke-0:0] smoke-0: 1 + ... + 2 = 3" in followed and "[smoke-1:1] smoke-1: 1 + ... + 2 = 3" in followed
    status = kube.ddpctl("status", "--json", cwd=project, check=True).json()
    assert (status["state"], status["master"]) == ("succeeded", {"address": "smoke-0.smoke", "port": 29501})
    assert len({pod["spec"]["nodeName"] for pod in kube.get("pods")}) == 2


def test_text_and_files_arrive_unchanged_and_lines_come_back_whole(kube, job):
    script = f"""
        import json, os, sys, time
        print(json.dumps([sys.argv[1:], os.environ["ODD"], os.environ["TOKEN"][::-1], os.environ["WORLD_SIZE"]]))
        print("token", os.environ["TOKEN"], os.path.getsize("link"), os.path.exists("ignored"), os.getcwd())
        for number in range(200):
            print(number, os.environ["RANK"] * 9000)
            if number == 100:
                time.sleep(1.5)
                print({BREAK_STREAMS.decode()!r})
                time.sleep(0.2)
        sys.stdout.buffer.write(b"no newline \\xff")
        """
    rest = f"args = {json.dumps(ODD, ensure_ascii=False)}\nenv = {{ ODD = '$(MASTER_ADDR)$$' }}\nsecrets = ['TOKEN']"
    noise = random.Random(0).randbytes(400_000)
    project = job(script, rest=rest, files={"data/noise": noise, ".gitignore": "ignored", "ignored": ""})
    (project / "link").symlink_to("data/noise")

    run = kube.ddpctl("run", "--nodes", "3", "--procs", "2", cwd=project, env={"TOKEN": SECRET}, check=True)

    for rank in range(6):
        first, second, *rest = lines_of(run.stdout, f"{project.name}-{rank // 2}:{rank}")
        assert json.loads(first) == [ODD, "$(MASTER_ADDR)$$", SECRET[::-1], "6"]
        assert second == "token *** 400000 False /ddpctl/work"
        rest.remove(BREAK_STREAMS.decode())
        assert rest[:-1] == [f"{number} {str(rank) * 9000}" for number in range(200)]
        assert rest[-1].startswith("no newline ")
    assert kube.ddpctl("status", "--json", cwd=project).json()["command"] == ["train.py", *ODD]
    plan = kube.ddpctl("plan", cwd=project, env={"TOKEN": SECRET}, check=True)
    assert SECRET not in run.output + plan.output + json.dumps(kube.get("jobs,pods")) and '"Secret"' not in plan.stdout
    tail = kube.ddpctl("logs", "--rank", "5", "--tail", "2", cwd=project, check=True).stdout.splitlines()
    assert [line.split()[:2] for line in tail] == [[f"[{project.name}-2:5]", word] for word in ("199", "no")]
    assert kube.ddpctl("logs", "--rank", "6", cwd=project).returncode == 2
    kube.ddpctl("stop", cwd=project, check=True)
    assert names(kube, "jobs,pods,services,configmaps,secrets") == {"kubernetes"}


def test_a_failure_is_blamed_on_the_rank_that_went_first_and_every_log_is_kept(kube, job):
    project = job("""
        import ctypes, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            try:
                raise ValueError("batch has 0 rows")
            finally:
                dist.destroy_process_group()
                # Stuck in native code: its victim is the first to exit, and its own traceback is never printed.
                lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
                lock(mutex), lock(mutex)
        dist.all_reduce(torch.ones(1))
        """)
    run = kube.ddpctl("run", cwd=project)
    assert run.returncode == 1 and "ValueError: batch has 0 rows" in run.stderr, run
    status = kube.ddpctl("status", "--json", cwd=project)
    cause = status.json()["cause"]
    assert (status.returncode, cause["host"], cause["rank"]) == (1, f"{project.name}-1", 1)
    assert (cause["summary"], cause["victims"]) == ("ValueError: batch has 0 rows", [0])
    assert "RuntimeError" in kube.ddpctl("logs", "--host", f"{project.name}-0", cwd=project).stdout


def test_a_rank_that_hangs_with_the_gil_is_named_with_its_stack(kube, job):
    project = job("""
        import ctypes, datetime, torch, torch.distributed as dist
        def deadlock():
            lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
            lock(mutex), lock(mutex)
        dist.init_process_group("gloo")
        dist.barrier()
        if dist.get_rank() == 1:
            deadlock()
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(seconds=2)
        dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
        """)
    assert kube.ddpctl("run", cwd=project).returncode
    cause = kube.ddpctl("status", "--json", cwd=project).json()["cause"]
    assert (cause["rank"], cause["kind"]) == (1, "hang") and cause["frames"][-1].endswith("in deadlock"), cause


def test_all_pods_restart_after_a_failed_rank_and_after_the_loss_of_pod_0(kube, job):
    script = """
        import os, sys, time
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0 and os.environ["RANK"] == "1":
            sys.exit(5)
        print("attempt", attempt)
        time.sleep(0 if attempt == 2 else 600)
        """
    project = job(script, rest="max_restarts = 2")
    run = start_until(kube, project, "attempt 1")
    first_process(kube, project, 0).kill()
    output, errors = run.communicate(timeout=200)
    assert (run.returncode, output.count("attempt 2")) == (0, 2), errors
    status = kube.ddpctl("status", "--json", cwd=project).json()
    assert (status["state"], status["attempt"]) == ("succeeded", 2)


def test_a_shared_checkpoint_outlives_the_pod_that_wrote_it(kube, job):
    script = """
        import os, pathlib, time
        saved = pathlib.Path("ckpt/step")
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            print("resumed from", saved.read_text(), os.path.exists("own"))
            raise SystemExit
        if os.environ["RANK"] == "0":
            open("own", "w").close()
            saved.parent.mkdir()
            saved.write_text("7")
        while not saved.exists():
            time.sleep(0.1)
        print("has it")
        time.sleep(600)
        """
    project = job(script, rest='max_restarts = 1\nshared = ["ckpt"]')
    run = start_until(kube, project, "has it")
    first_process(kube, project, 0).kill()
    output, errors = run.communicate(timeout=200)
    assert (run.returncode, output.count("resumed from 7 False")) == (0, 2), output + errors


def test_a_pod_that_runs_out_of_memory_fails_the_whole_job(kube, job):
    project = job("import time; print('working'); time.sleep(600)")
    run = start_until(kube, project, "working")
    first_process(kube, project, 1).kill()
    _, errors = run.communicate(timeout=200)
    assert run.returncode == 137 and "OOMKilled" in errors and f"{project.name}-1" in errors
    assert not any(kube.cluster.processes(host) for host in kube.cluster.hosts)


def test_a_pod_whose_network_goes_down_fails_the_whole_job(kube, job):
    project = job("import time; print('working'); time.sleep(600)", rest='peer_timeout = "3s"')
    run = start_until(kube, project, "working")
    hosts = [kube.cluster.number(pod["spec"]["nodeName"]) for pod in kube.get("pods")]
    kube.cluster.lab.cut(hosts[1])
    try:
        _, errors = run.communicate(timeout=200)
    finally:
        kube.cluster.lab.heal(hosts[1])
    assert run.returncode == 1 and "was lost" in errors and "network went down" in errors


def test_a_started_job_is_protected_and_stop_removes_only_its_own(kube, job):
    script = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("saving"))
        print("working")
        time.sleep(600)
        """
    project = job(script, rest='stop_grace = "5s"')
    kube.kubectl("create", "configmap", project.name)
    kube.kubectl("create", "secret", "generic", f"{project.name}-ddpctl")
    assert kube.ddpctl("start", cwd=project, check=True).stdout.count("] working") == 2
    status = kube.ddpctl("status", "--json", cwd=project, check=True).json()
    assert [(rank["state"], rank["last_line"]) for rank in status["ranks"]] == [("running", "working")] * 2
    again = kube.ddpctl("start", cwd=project)
    assert again.returncode == 3 and "--replace" in again.stderr
    follower = kube.popen("logs", "-f", cwd=project)
    read_until(follower, "working")
    wait_until(lambda: sum("--follow" in p.command and project.name in p.command for p in processes.every()) >= 2)

    kube.ddpctl("stop", cwd=project, check=True)

    assert follower.communicate(timeout=100)[0].count("] saving") == 2
    assert not any(kube.cluster.processes(host) for host in kube.cluster.hosts)
    assert names(kube, "jobs,pods,services,configmaps,secrets") == {
        "kubernetes",
        project.name,
        f"{project.name}-ddpctl",
    }
    assert kube.ddpctl("status", "--json", cwd=project).json()["state"] == "none"
    assert kube.ddpctl("stop", cwd=project).returncode == 0


def test_ctrl_c_stops_the_job_and_shows_its_last_lines(kube, job):
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), time.sleep(6), sys.exit()))
        print("working")
        time.sleep(600)
        """
    run = start_until(kube, job(script), "working")
    os.killpg(run.pid, signal.SIGINT)
    output, errors = run.communicate(timeout=100)
    assert (run.returncode, output.count("saving"), output.count("working")) == (130, 2, 0), errors
    assert not kube.get("jobs,pods")


def test_a_job_with_an_api_is_up_when_healthy_and_test_reaches_it(kube, job):
    script = """
        import http.server
        class Health(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(404) if self.path != "/ready" else (self.send_response(200), self.end_headers())
        http.server.HTTPServer(("", 8100), Health).serve_forever()
        """
    project = job(script, rest='[api]\nhealth = "/ready"')
    kube.ddpctl("start", "--nodes", "1", cwd=project, check=True)
    assert kube.ddpctl("status", "--json", cwd=project).json()["api_healthy"] is True
    rows = {row["name"]: row for row in kube.ddpctl("test", "--json", cwd=project).json()["measurements"]}
    assert rows["health"]["ok"] and "501" in rows["completion"]["detail"]
    (earlier,) = names(kube, "pods")
    kube.ddpctl("start", "--nodes", "1", "--replace", cwd=project, check=True)
    assert earlier not in names(kube, "pods")
    kube.ddpctl("stop", cwd=project, check=True)


def test_the_command_that_plan_prints_makes_a_secret_that_stop_removes(kube, job):
    kube.kubectl("create", "namespace", "training")
    project = job(cluster='namespace = "training"', rest='secrets = ["TOKEN"]')
    command = kube.ddpctl("plan", cwd=project, check=True).stderr.partition("`kubectl apply`: ")[2]
    kube.cluster.run("sh", "-c", command, env={**kube.env, "TOKEN": "a b"}, check=True)
    assert [secret["data"] for secret in kube.get("secrets", "--namespace=training")] == [{"TOKEN": "YSBi"}]
    kube.ddpctl("stop", cwd=project, check=True)
    assert not kube.get("secrets", "--namespace=training")


def test_start_says_what_it_waits_for_when_the_api_does_not_answer(kube, job):
    project = job("import time; time.sleep(600)", rest="[api]")
    with kube.popen("start", "--nodes", "1", cwd=project) as start:
        try:
            assert any("waiting for /health on port 8100 of pod 0" in line for line in start.stderr)
        finally:
            kube.ddpctl("stop", cwd=project, check=True)

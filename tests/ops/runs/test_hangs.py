"""`stacks`, silent jobs and stalled start-ups."""

from tests.support.jobs import ONE_THREAD, STAY
from tests.support.waiting import wait_until


def start(cluster, script, settings="", files=()):
    hosts = cluster.hosts_file(f'[job]\nscript = "train.py"\n{settings}')
    project = cluster.project({"train.py": script, "hosts.toml": hosts, **dict(files)})
    return project, cluster.popen("run", cwd=project)


def read_until(run, text, count=1):
    seen = ""
    while seen.count(text) < count:
        line = run.stdout.readline()
        assert line, seen + run.stderr.read()
        seen += line
    return seen


def stop(cluster, project, run):
    cluster.ddpctl("stop", cwd=project, check=True)
    return run.communicate(timeout=60)[0]


def test_stacks_puts_the_rank_in_native_code_first_and_harms_neither_the_job_nor_its_sitecustomize(cluster):
    script = """
        import builtins, ctypes, os, torch.distributed as dist
        dist.init_process_group("gloo")
        def load_batch():
            while not os.path.exists("go"):
                ctypes.PyDLL(None).sleep(2)  # holds the GIL
        print("ready", builtins.MINE)
        if dist.get_rank() == 2:
            load_batch()
        dist.barrier()
    """
    settings = ONE_THREAD.replace(" }", ', PYTHONPATH = "site" }')
    project, run = start(cluster, script, settings, {"site/sitecustomize.py": "import builtins; builtins.MINE = 42"})
    read_until(run, "ready 42", 3)
    odd, rest = cluster.ddpctl("stacks", "--json", cwd=project, check=True).json()["stacks"]
    assert (odd["ranks"], odd["hosts"], rest["ranks"]) == ([2], ["node3"], [0, 1])
    assert odd["stack"].endswith("in load_batch") and rest["stack"].endswith("in barrier")
    assert cluster.ddpctl("stacks", cwd=project).stdout.startswith('rank 2 on node3\n  File "train.py", line 9')
    cluster.on("node3", f"touch ddpctl/{project.name}/go")
    run.communicate(timeout=100)
    assert run.returncode == 0
    assert "is not running" in cluster.ddpctl("stacks", cwd=project).stderr


def test_a_silent_job_has_its_stacks_logged_and_shown_with_the_rank_that_stalls_the_start_up(cluster):
    script = """
    import os, time
    if os.environ["RANK"] == "1":
        time.sleep(600)
    """
    project, run = start(cluster, script + STAY, "hang_after = 2")

    def hung():
        status = cluster.ddpctl("status", "--json", cwd=project).json()
        stalled = "start-up is stalled: still waiting for rank 1 to reach rank 0" in status.get("notes", ())
        return stalled and [group["ranks"] for group in status["hang"]] == [[1], [0, 2]] and status

    assert wait_until(hung, "the hang", interval=1)["state"] == "running"
    log = stop(cluster, project, run)
    assert "[node2:ddpctl] no rank has written anything for 2s; rank 1 stands at:" in log
    assert 'train.py", line 4 in <module>' in log and "waiting for rank 1 to reach rank 0" in log


def test_a_silent_job_whose_api_is_healthy_is_idle_until_the_api_goes(cluster):
    script = """
        import http.server, os, threading, time
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200 if time.monotonic() < until else 503)
                self.end_headers()
            def log_message(self, *_):
                pass
        until = time.monotonic() + 600
        if os.environ["RANK"] == "0":
            threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 8100), Handler).serve_forever).start()
            print("serving")
            time.sleep(6)
            until = print("was left in peace") or 0
        time.sleep(600)
    """
    _, run = start(cluster, script, 'hang_after = 4\non_hang = "stop"\n[api]\nport = 8100')
    out, err = run.communicate(timeout=100)
    assert "was left in peace" in out and "no rank wrote anything for 4s" in err and run.returncode == 1

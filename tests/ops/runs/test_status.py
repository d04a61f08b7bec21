import json
import signal
import sys

import pexpect

from tests.support.jobs import STAY

BUSY = """
    import os, threading
    def spin():
        while True:
            pass
    if os.environ["RANK"] == "1":
        ballast = b"x" * 100_000_000
        threading.Thread(target=spin, daemon=True).start()
"""


def test_status_shows_each_ranks_vitals_and_watch_follows_the_run_to_its_end(cluster):
    hosts = cluster.hosts_file('[job]\nscript = "train.py"', ["node1", "node2"])
    project = cluster.project({"train.py": BUSY + STAY, "hosts.toml": hosts})
    before = cluster.ddpctl("status", cwd=project)
    assert (before.returncode, before.stdout) == (1, f"{project.name} has not run on these hosts\n")
    cluster.ddpctl("start", cwd=project, check=True)
    watch = cluster.popen("status", "--watch", "--json", cwd=project)
    program, *args = cluster.command(sys.executable, "-m", "launcher", "status", "--watch")
    screen = pexpect.spawn(program, args, cwd=project, env=cluster.environment({"TERM": "xterm"}), timeout=100)
    try:
        watch.stdout.readline()
        idle, busy = json.loads(watch.stdout.readline())["ranks"]
        assert busy["memory_bytes"] > 100_000_000 > idle["memory_bytes"] > 0
        assert busy["cpu_percent"] > idle["cpu_percent"]
        assert idle["last_line"].startswith("joined on port") and 0 < idle["last_line_age"] < idle["uptime"]
        watch.send_signal(signal.SIGINT)
        watch.communicate(timeout=60)
        assert watch.returncode == 0
        screen.expect("joined on port")
    finally:
        cluster.ddpctl("stop", cwd=project, check=True)
    screen.expect("stopped")
    screen.expect(pexpect.EOF)
    assert screen.wait() == 1

"""The controller itself on Windows Python under Wine, with a local host."""

import json
from pathlib import Path

import click

from tests.support.sshd import free_port
from tests.support.waiting import wait_until
from tests.support.wine import windows_path

RANK = """
import os, socket, time
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
print("snow ☃")
with socket.create_server(master), socket.create_connection(master) as link:
    link.send(b"x")
    time.sleep(300)
"""
# Runs every verb from inside Wine: a detached process would keep a Unix pipe open, though no Windows one.
USER = """
import json, subprocess, sys
results = []
for verb in (["start"], ["status", "--json"], ["logs"], ["stop"], ["status", "--json"]):
    done = subprocess.run([sys.executable, "-m", "launcher", *verb], stdin=subprocess.DEVNULL, capture_output=True)
    results.append((done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")))
print(json.dumps(results))
"""


def test_a_job_outlives_the_command_that_started_it_and_is_stopped_by_another(wine):
    project = wine.drive / "my project"
    project.mkdir()
    (project / "rank.py").write_text(RANK)
    job = f'script = "rank.py"\nstop_grace = "1s"\nmaster_port = {free_port()}'
    (project / "hosts.toml").write_text(f'hosts = ["local"]\n[job]\n{job}')
    # What the controller needs for local hosts is pure Python.
    folders = Path(__file__).parents[2], Path(click.__file__).parents[1]
    env = {"PYTHONPATH": ";".join(map(windows_path, folders))}

    results = json.loads(wine.python("-c", USER, cwd=project, env=env, check=True).stdout)

    assert [code for code, _, _ in results] == [0, 0, 0, 0, 1], results
    _, running, logs, _, stopped = (out for _, out, _ in results)
    assert (json.loads(running)["state"], json.loads(stopped)["state"]) == ("running", "stopped")
    assert logs.splitlines() == ["[local:0] snow ☃"]
    wait_until(lambda: not wine.running(), "every Python to end")

import contextlib
import json
import logging
import re
import shutil

import pytest

from launcher.config.model import Host
from launcher.contract.errors import Refused
from launcher.host.agent.calls import execute, logs, weights
from launcher.remote.calllog import MAX_TEXT
from launcher.remote.fleet import Fleet
from tests.support.lab import CHECKOUT

HOST = Host("one", "local")
SECRETS = ["hunter2-plain", "hunter2 'single' \"double\" back\\slash\\", "hunter2-é\nhunter2-second-line"]


@pytest.fixture
def agent(caplog):
    caplog.set_level(logging.DEBUG, "launcher")
    with contextlib.closing(Fleet([HOST], secrets=SECRETS)) as fleet:
        assert fleet.agent(HOST).identity
        yield fleet.agent(HOST)


def test_a_call_shows_its_host_arguments_time_and_result(agent, caplog):
    agent.call(weights.locate, "/")

    assert caplog.messages[-2] == "one: call weights.locate(path='/')"
    assert re.fullmatch(r"one: weights.locate returned in \d+ ms: '/'", caplog.messages[-1])


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_hidden_in_arguments_in_errors_and_where_a_text_is_cut(agent, caplog, tmp_path, secret):
    argv = [secret, "x" * (MAX_TEXT - 9) + secret]
    with pytest.raises(Refused, match="there is no program hunter2"):
        agent.call(execute.run, argv, str(tmp_path), {"OTHER": "hunter2-undeclared"}, {"KEY": secret}, None)

    assert re.search(r"execute.run failed in \d+ ms: there is no program \*\*\*", caplog.text)
    assert "secrets={KEY: ***}" in caplog.text
    assert "hunter2" not in caplog.text


def test_idle_polls_are_shown_once_and_a_change_of_state_is_shown(agent, caplog):
    shutil.copytree(CHECKOUT / "tests/saved_runs/format-1/state", agent.identity.state, dirs_exist_ok=True)

    def poll():
        return agent.call(logs.read, "reader", "resnet", "node1", "0001-a089d1", {}, None, None)

    assert [poll().view is None for _ in range(4)] == [False, True, True, True]
    assert (caplog.text.count("call logs.read"), caplog.text.count("logs.read returned")) == (1, 1)

    with open(f"{agent.identity.state}/jobs/resnet/node1/runs/0001-a089d1/events.jsonl", "a") as journal:
        journal.write("\n")
    assert poll().view
    assert (caplog.text.count("call logs.read"), caplog.text.count("logs.read returned")) == (1, 2)


def test_a_verbose_run_shows_each_step_and_neither_a_secret_nor_the_token(cluster):
    hosts = cluster.hosts_file('[job]\nsecrets = ["KEY"]', cluster.hosts[:2])
    project = cluster.project({"job.py": "import os\nraise KeyError(os.environ['KEY'])", "hosts.toml": hosts})

    result = cluster.ddpctl("run", "--verbose", "job.py", "--key", SECRETS[1], cwd=project, env={"KEY": SECRETS[1]})

    steps = ("ssh -G", "using paramiko", "connected to", "host key", "public key", "logged in", "started the command")
    calls = ("bootstrap says", "call survey.take", "runs.launch returned", "logs.read returned", "closing")
    assert re.search(".*".join(f"debug: node2: [^\n]*{step}" for step in (*steps, *calls)), result.stderr, re.DOTALL)
    (plan,) = cluster.home(1).glob(f".ddpctl/jobs/{project.name}/*/runs/*/plan.json")
    assert json.loads(plan.read_text())["run"]["token"] not in result.output
    assert "KeyError" in result.output
    assert "hunter2" not in result.output

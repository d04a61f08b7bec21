import contextlib
import importlib
import inspect
import pkgutil
import re
import socket
import subprocess
import sys
from typing import get_args

import pytest

from launcher.config.model import Host
from launcher.contract.errors import Refused, Unreachable
from launcher.contract.records import decoder
from launcher.host.agent import calls
from launcher.host.agent.calls import execute, net, pull, runs, transfer
from launcher.remote.fleet import Fleet
from tests.support.lab import CHECKOUT

HOST = Host("one", "local")

CALLER = """\
from launcher.contract.history import View
from launcher.host.agent.calls import pull, runs, transfer, tunnel
from launcher.remote.agent import Agent

def on_item(item: pull.Item) -> None: ...
def on_text(text: str) -> None: ...

def use(agent: Agent) -> None:
    view: View | None = agent.call(runs.view, "job", "host", run=None)
    agent.call(runs.view, "job", "host", 7)  # wrong
    agent.call(runs.view, "job", "host")  # wrong
    agent.call(runs.view, "job", "host", None, vital=True)  # wrong
    agent.call("runs.view")  # wrong
    text: str = agent.call(runs.view, "job", "host", None)  # wrong
    agent.stream(pull.send, on_item, [])
    agent.stream(pull.send, on_text, [])  # wrong
    agent.send(tunnel.write, tunnel.Packet(1, b""))
    agent.send(tunnel.write, b"")  # wrong
    on_text(next(agent.subscribe(tunnel.packets)))  # wrong
    with agent.pipeline() as pipeline:
        pipeline.send(transfer.write, [(0, 0, b"data")])
        pipeline.send(transfer.write, [(0, 0, "data")])  # wrong
"""


@pytest.fixture
def agent(monkeypatch):
    monkeypatch.setenv("HOSTS_OWN", "held-by-the-host")
    with contextlib.closing(Fleet([HOST])) as fleet:
        yield fleet.agent(HOST)


def test_mypy_rejects_each_wrong_call_and_no_other(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)

    argv = [sys.executable, "-m", "mypy", tmp_path / "caller.py"]
    checked = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True)

    rejected = {int(number) for number in re.findall(r"caller\.py:(\d+): error", checked.stdout)}
    assert rejected == {number for number, line in enumerate(CALLER.splitlines(), 1) if line.endswith("# wrong")}


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(calls.__path__)])
def test_every_call_has_annotations_that_can_be_decoded(name):
    module = importlib.import_module(f"{calls.__name__}.{name}")
    for function in vars(module).values():
        if inspect.isfunction(function) and function.__module__ == module.__name__ and function.__name__[0] != "_":
            kinds = dict(function.__annotations__)
            assert next(iter(kinds)) == "session"
            del kinds["session"]
            if "emit" in kinds:
                (kinds["emit"],), _ = get_args(kinds["emit"])
            assert all(map(decoder, kinds.values()))


def test_items_and_raw_bytes_arrive_as_records(agent, tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(256)))
    items = []

    (file,) = agent.call(pull.find, str(tmp_path), "file", skip=None).files
    agent.stream(pull.send, items.append, [pull.Request(file, [])])

    first, second, third = items
    assert (first.opened.file, second.block.data, third.closed.outcome) == (file, bytes(range(256)), "whole")


def test_the_host_refuses_a_wrong_argument_and_answers_the_next_call(agent):
    with pytest.raises(Refused, match=r"one: .*runs\.view.*expected str, got int"):
        agent.call(runs.view, "job", "one", 7)
    assert agent.call(runs.view, "job", "one", None) is None


def test_a_pipeline_raises_the_error_of_a_call_that_it_did_not_wait_for(agent, tmp_path):
    with pytest.raises(Refused, match="the disk is full"), agent.pipeline() as pipeline:
        pipeline.send(transfer.require_room, str(tmp_path), 2**62)


def test_a_port_probe_says_why_it_failed(agent):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        assert "refused" in agent.call(net.probe_port, *server.getsockname())
        server.listen()
        assert agent.call(net.probe_port, *server.getsockname()) is None


def test_a_secret_without_a_value_is_the_hosts_own_and_is_hidden(agent, tmp_path):
    argv = ["sh", "-c", 'echo "$HOSTS_OWN ${#HOSTS_OWN} ${ABSENT-unset}"']

    finished = agent.call(execute.run, argv, str(tmp_path), {}, {"HOSTS_OWN": None, "ABSENT": None}, None)

    assert finished == (0, b"*** 16 unset\n", 0)


def test_an_agent_that_cannot_start_says_why_at_the_first_call(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DDPCTL_HOME", str(tmp_path / "file/state"))

    with (
        contextlib.closing(Fleet([HOST])) as fleet,
        pytest.raises(Unreachable, match=r"did not start.*Not a directory"),
    ):
        fleet.agent(HOST).call(runs.views, "job", "one")

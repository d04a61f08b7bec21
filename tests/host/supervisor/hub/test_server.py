"""A real hub and a real link, on loopback."""

import contextlib
import socket
import struct
import subprocess
import sys

import pytest

from launcher.contract.orders import Report
from launcher.contract.plan import HostPlan, Plan, Policy, RunPlan
from launcher.contract.status import Endpoint
from launcher.host.supervisor.hub.client import HubClient
from launcher.host.supervisor.hub.server import Hub
from launcher.host.supervisor.recorder import Clock
from tests.support.lab import CHECKOUT
from tests.support.sshd import free_port
from tests.support.waiting import wait_until


@pytest.fixture
def run():
    where = Endpoint("127.0.0.1", free_port())
    return RunPlan("job", "0001-a", {"a": 1}, where, where, "token", Policy(), 0.0)


def link_to(run):
    return HubClient(Plan(run, HostPlan("a", "", "", "", ())), Clock(), lambda: None)


@pytest.fixture
def joined(run):
    hub, link = Hub(run), link_to(run)
    wait_until(lambda: link.order and link.order.action == "run", "the order to run")
    yield run.hub, link
    link.close()
    hub.join()


def verdict_after_success(link):
    return wait_until(lambda: link.tell(Report(0, "done")) or link.order.verdict, "the verdict").state


@pytest.mark.parametrize(
    "message",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 100_000,
        b"[" * 20_000 + b"\n",
        b'{"token": "wrong", "host": "a", "supervisor": 1, "dial": 1}\n{"stop": true}\n',
        b'{"token": "token", "host": "a", "supervisor": 1, "dial": 1}\n{"stop": true}\n',
    ],
    ids=["http", "binary", "nested", "wrong token", "second supervisor"],
)
def test_a_stranger_is_sent_away_and_changes_nothing(joined, message):
    where, link = joined
    with socket.create_connection(where, 60) as stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(message)
        assert stranger.recv(100) == b""
    assert verdict_after_success(link) == "succeeded"


@pytest.mark.parametrize(
    "answer",
    [b'{"token": "0123", "arrived": "127.0.0.1"}\n', b'{"clock": "noon"}\n', b"[" * 20_000 + b"\n"],
    ids=["the agent that still holds the port", "no clock", "nested"],
)
def test_a_link_that_dials_before_the_hub_has_its_port_dials_again(run, answer):
    with socket.create_server(run.hub) as holder:
        link = link_to(run)
        with holder.accept()[0] as early:
            early.settimeout(60)
            early.sendall(answer)
            while early.recv(4096):
                pass
    assert link.order is None
    hub = Hub(run)
    wait_until(lambda: link.order, "an order")
    assert verdict_after_success(link) == "succeeded"
    link.close()
    hub.join()


def test_a_connection_that_is_reset_is_dialled_again_and_loses_no_host(joined):
    _, link = joined
    (old,) = link._open
    old.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    old.socket.shutdown(socket.SHUT_RDWR)
    wait_until(lambda: link._open and old not in link._open, "a new connection")
    assert verdict_after_success(link) == "succeeded"


def test_a_supervisor_imports_nothing_heavy():
    modules = "launcher.host.supervisor.main, launcher.host.supervisor.hub.server, launcher.host.supervisor.health"
    # As on a host, where the package's own __init__ is empty.
    code = (
        "import sys, types; sys.modules['launcher'] = types.ModuleType('launcher');"
        f"sys.modules['launcher'].__path__ = [{str(CHECKOUT / 'launcher')!r}]; import {modules}; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True).split()
    assert {"ssl", "_hashlib", "asyncio", "logging", "dataclasses", "email"}.isdisjoint(loaded)


def test_a_supervisor_that_was_replaced_cannot_take_its_place_back(run):
    run = run._replace(policy=Policy(max_restarts=1, host_wait=60))
    hub, hello = Hub(run), b'{"token": "token", "host": "a", "supervisor": 1, "dial": %d}\n{}\n'
    with socket.create_connection(run.hub, 60) as old:
        old.sendall(hello % 1)
        assert old.recv(100)
        link = link_to(run)
        wait_until(lambda: link.order and link.order.action == "halt", "the order to halt")
    with socket.create_connection(run.hub, 60) as old, contextlib.suppress(ConnectionError):
        old.sendall(hello % 2)
        assert old.recv(100) == b""
    wait_until(lambda: link.tell(Report(0, "gone")) or link.order[:2] == ("run", 1), "the second attempt")
    assert wait_until(lambda: link.tell(Report(1, "done")) or link.order.verdict, "the verdict").state == "succeeded"
    link.close()
    hub.join()

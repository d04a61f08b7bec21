"""Dialling an agent's answering machine, on loopback."""

import socket
import sys
import threading
import time

import pytest

from launcher.contract.probes import Dial
from launcher.host.net.probes import Answerer, reach_all
from tests.support.sshd import free_port


@pytest.fixture
def answerer():
    made = Answerer()
    yield made
    made.close()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_hasty_dial_waits_for_an_address_that_connected_but_is_slow_to_answer(answerer, monkeypatch):
    monkeypatch.setattr("launcher.host.net.probes.BUSY_WAIT", 60)
    monkeypatch.setattr("launcher.host.net.probes.TIMEOUT", 60)
    port = free_port()
    quick = socket.create_server(("127.0.0.1", port))
    slow = socket.create_server(("127.0.0.2", port))

    def answer_in_turn():
        slow.settimeout(60)
        connection = slow.accept()[0]
        answerer.hold(quick)
        time.sleep(1)
        answerer._answer(connection)

    with slow:
        threading.Thread(target=answer_in_turn, daemon=True).start()
        reaches = reach_all(
            [Dial("a", address, port, answerer.token) for address in ("127.0.0.1", "127.0.0.2")], hasty=True
        )
    assert [reach.outcome for reach in reaches] == ["ok", "ok"]


@pytest.mark.parametrize("answer", [b"SSH-2.0\r\n", b"[]\n", b"[" * 20_000 + b"\n"], ids=["text", "list", "nested"])
def test_a_stranger_that_answers_a_dial_is_reported(answer):
    def answer_once():
        with stranger.accept()[0] as connection:
            connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as stranger:
        threading.Thread(target=answer_once, daemon=True).start()
        [reach] = reach_all([Dial("a", *stranger.getsockname(), "token")])
    assert (reach.outcome, reach.error) == ("answer", "something else answered")

import contextlib
import socket

import pytest

from launcher.contract.framing import pack
from launcher.contract.status import Endpoint
from launcher.host.transfer.peers import NONCE, Peer, PeerError, PeerServer


@pytest.fixture
def server():
    asked = []
    made = PeerServer("127.0.0.1", "secret", 30, lambda request: asked.append(request) or [{}, {"data": b"block"}])
    made.asked, made.where = asked, Endpoint("127.0.0.1", made.port)
    yield made
    made.close()


def test_a_peer_with_the_secret_is_answered(server):
    with contextlib.closing(Peer(server.where, "secret", 30)) as peer:
        assert [frame.blob for frame in peer.ask({"what": 1})] == [b"block"]


def test_a_peer_without_the_secret_is_turned_away_unheard(server):
    with pytest.raises(PeerError):
        Peer(server.where, "wrong", 30)
    with socket.create_connection(server.where) as plain, contextlib.suppress(ConnectionResetError):
        plain.sendall(pack({"what": "x" * 100}))
        assert len(plain.makefile("rb").read()) == NONCE

    assert server.asked == []

import contextlib
import socket
import ssl

import pytest

from launcher.bridge import wire
from launcher.bridge.mesh import BridgeError, Mesh
from launcher.bridge.streams import Streams
from launcher.ops.launch.bridge import make_certificate
from tests.support.bridge import Gates

STORE = {"service": "store", "attempt": 0}


@pytest.fixture
def service():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.mark.parametrize(("source", "target"), ["ab", "ac", "ca", "cd", "cc"])
def test_any_host_reaches_a_service_on_any_other_even_if_neither_can_be_dialled(tmp_path, service, source, target):
    gates = Gates(tmp_path, "abcd", hidden="cd", services={"echo": service.getsockname()[1]}).gates
    for _ in range(2):
        with gates[source].connect(target, "echo", 60) as near, service.accept()[0] as far:
            near.sendall(b"there")
            far.sendall(far.recv(5, socket.MSG_WAITALL) + b" and back")
            far.close()
            assert near.makefile("rb").read() == b"there and back"
    with pytest.raises(ConnectionRefusedError):
        gates[source].connect(target, "unknown", 60)


@pytest.mark.parametrize("shown", ["nothing in the clear", "no certificate", "another run's certificate"])
def test_the_port_turns_away_a_peer_without_the_runs_certificate(tmp_path, shown):
    gates = Gates(tmp_path, "a")
    tls = ssl.create_default_context(cafile=gates.certificate)
    tls.check_hostname = False
    if shown == "another run's certificate":
        (tmp_path / "other.pem").write_text(make_certificate())
        tls.load_cert_chain(tmp_path / "other.pem")
    with pytest.raises(OSError):
        wire.dial(gates.addresses["a"], STORE, 60, None if shown == "nothing in the clear" else tls)
    with wire.dial(gates.addresses["a"], STORE, 60, wire.tls_context(gates.certificate, server=False)) as admitted:
        assert admitted.version().startswith("TLS")


def test_the_port_on_loopback_turns_away_a_process_without_the_token(tmp_path):
    gate = Gates(tmp_path, "a").gates["a"]
    for token in (None, "0" * len(gate.token)):
        with pytest.raises(ConnectionResetError):
            wire.dial(("127.0.0.1", gate.local_port), {**STORE, "token": token}, 60, None)
    wire.dial(("127.0.0.1", gate.local_port), {**STORE, "token": gate.token}, 60, None).close()


def test_a_second_process_cannot_join_as_the_same_rank(tmp_path):
    layout = Gates(tmp_path, "ab").layouts()[0]
    first = Streams(layout, wire.tls_context(layout.certificate, server=False), 0, 1)
    with contextlib.closing(first), pytest.raises(BridgeError, match="another process has joined as this rank"):
        Mesh(layout, 0).connect(60)

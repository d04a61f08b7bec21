"""The two ranks' own programs and the real tunnel, around small stand-ins for llama.cpp's."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from launcher.contract.bridge import CERTIFICATE_FILE
from launcher.contract.variables import RUN_DIR
from launcher.host.llama.worker import drop_partial_tensors
from launcher.ops.launch.bridge import make_certificate
from tests.support.lab import CHECKOUT
from tests.support.sshd import free_port

# Like the real worker, it serves one client at a time. It answers a request with its name and the request reversed.
WORKER = """
import os, socket, sys
given = dict(zip(sys.argv[2::2], sys.argv[3::2]))
with socket.create_server((given["--host"], int(given["--port"]))) as server:
    while True:
        with server.accept()[0] as client:
            if request := client.recv(3_000_000, socket.MSG_WAITALL):
                client.sendall(sys.argv[1].encode() + request[::-1])
"""
SERVER = """
import os, socket, sys
for endpoint in sys.argv[2].split(",") * 2:
    address, port = endpoint.split(":")
    with socket.create_connection((address, int(port))) as worker:
        worker.sendall(request := os.urandom(3_000_000))
        reply = worker.makefile("rb").read()
        print(address, reply[:1].decode(), reply[1:] == request[::-1])
"""


@pytest.fixture
def rank(tmp_path):
    """rank(module, options, script, its arguments...) starts one. Those with the same `run` share a certificate."""
    port = str(free_port())

    def start(module, options, script, *arguments, run="ours", wait=60):
        folder = tmp_path / run
        if not folder.exists():
            folder.mkdir()
            (folder / CERTIFICATE_FILE).write_text(make_certificate())
        program = folder / f"{module}{len(list(folder.iterdir()))}"
        program.write_text(f"#!{sys.executable}\n{script}")
        program.chmod(0o755)
        env = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            RUN_DIR: str(folder),
            "OMP_NUM_THREADS": "",
        }
        code = f"from launcher.host.llama import {module} as m; m.WORKER_WAIT = {wait}; m.main()"
        argv = [sys.executable, "-c", code, *options.split(), "--", program, *arguments]
        process = subprocess.Popen(
            argv, env=env, cwd=CHECKOUT, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        return process

    with contextlib.ExitStack() as stack:
        yield start


def worker(rank, name, tmp_path, **options):
    return rank("worker", f"--name={name} --first=a --cache={tmp_path}/cache", WORKER, name, **options)


def test_the_server_reaches_each_worker_on_loopback_in_order_and_again(rank, tmp_path):
    server = rank("server", "--name=a --api-key-env=K --worker=c --worker=b", SERVER)
    for name in "bc":
        worker(rank, name, tmp_path)
    assert server.communicate()[0].splitlines() == ["127.0.0.1 c True", "127.0.0.1 b True"] * 2


@pytest.mark.slow
def test_a_worker_of_another_run_is_not_let_in(rank, tmp_path):
    worker(rank, "b", tmp_path, run="another")
    server = rank("server", "--name=a --api-key-env=K --worker=b", SERVER, wait=3)
    output, errors = server.communicate()
    assert not output and "b has not dialled a" in errors


@pytest.mark.parametrize(
    ("script", "code", "last"),
    [
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
        ("pass", 1, "ended: exit code 0"),
        (
            "exit('0.01.002 E load: failed to allocate 9 GB\\nerror loading model\\nbye')",
            1,
            "load: failed to allocate 9 GB",
        ),
    ],
)
def test_a_rank_ends_as_its_program_did(rank, script, code, last):
    server = rank("server", "--name=a --api-key-env=K", script)
    assert server.communicate()[1].strip().endswith(last)
    assert server.returncode == code


def test_only_a_cached_tensor_that_is_cut_short_is_dropped(tmp_path):
    (tmp_path / "rpc").mkdir()
    for size in (0, 4096, 6000, 6016):
        (tmp_path / "rpc" / str(size)).write_bytes(bytes(size))
    drop_partial_tensors(str(tmp_path), {6016})
    assert sorted(os.listdir(tmp_path / "rpc")) == ["6000", "6016"]

"""The contenders. Each is two processes of one thread on loopback, which stand for two hosts."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from launcher.serve.options import LINK_ADDRESS, LINK_KEY, LINK_PORT

_RELAY = Path(__file__).parents[1] / "relay.py"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class Setup(NamedTuple):
    model: Path
    layers: int
    llama: Path | None
    gguf: Mapping[str, Path]  # by precision
    rounds: int
    soak: int


class Server(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.port = _free_port()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data)
        request.add_header("Content-Type", "application/json")
        with _DIRECT.open(request, timeout=600) as reply:
            return json.load(reply)

    def resident(self) -> int:
        return sum(psutil.Process(process.pid).memory_info().rss for process in self._processes)

    def cpu_seconds(self) -> float:
        return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in self._processes)

    def spawn(self, *command: object, **variables: str) -> None:
        env = {**os.environ, **_ONE_THREAD, "DDPCTL_API_KEY": "", **variables}
        process = subprocess.Popen(list(map(str, command)), env=env, stdout=self._log, stderr=self._log)
        self._processes.append(self.enter_context(process))
        self.callback(process.kill)

    def wait_for(self, attempt: Callable[[], object]) -> None:
        while all(process.poll() is None for process in self._processes):
            with contextlib.suppress(OSError):
                attempt()
                return
            time.sleep(0.2)
        self._log.seek(0)
        sys.exit(f"{self._log.read()[-3000:].decode(errors='replace')}\nerror: a server did not start")


@contextlib.contextmanager
def ddpctl(setup: Setup, *options: str, round_trip: float = 0) -> Iterator[Server]:
    """Serves in float32 without speculation, unless `options` say otherwise."""
    with Server() as server:
        master, own, relayed = (str(_free_port()) for _ in range(3))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master, "WORLD_SIZE": "2", LINK_KEY: os.urandom(16).hex()}
        second = {LINK_PORT: own}
        if round_trip:
            routes = f"{relayed}=127.0.0.1:{master}", f"127.0.0.2:{own}=127.0.0.1:{own}"
            server.spawn(sys.executable, _RELAY, round_trip, *routes)
            second |= {"MASTER_PORT": relayed, LINK_ADDRESS: "127.0.0.2"}
        usual = f"--model={setup.model}", f"--port={server.port}", "--device=cpu", "--dtype=float32"
        for variables in ({**shared, "RANK": "0"}, {**shared, "RANK": "1", **second}):
            server.spawn(sys.executable, "-m", "launcher.serve", *usual, "--speculation=off", *options, **variables)
        server.wait_for(lambda: server.ask("/health"))
        yield server


@contextlib.contextmanager
def llama(setup: Setup, gguf: Path, slots: int, context: int) -> Iterator[Server]:
    """llama-server runs the first half of the layers, and its worker the second half and the head."""
    assert setup.llama
    with Server() as server:
        worker = _free_port()
        server.spawn(setup.llama / "ggml-rpc-server", "--host", "127.0.0.1", "--port", worker, "--threads", 1)
        server.wait_for(lambda: socket.create_connection(("127.0.0.1", worker)).close())
        server.spawn(
            *(setup.llama / "llama-server", "--model", gguf, "--host", "127.0.0.1", "--port", server.port),
            *("--rpc", f"127.0.0.1:{worker}", "--n-gpu-layers", setup.layers // 2 + 1, "--threads", 1),
            *("--parallel", slots, "--ctx-size", slots * context),
        )
        server.wait_for(lambda: server.ask("/health"))
        yield server


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])

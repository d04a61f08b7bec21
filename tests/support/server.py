"""The inference server's ranks as plain processes on loopback, without the launcher."""

import contextlib
import os
import re
import subprocess
import sys
import urllib.request

from launcher.ops.api.client import ApiClient, ApiFailure
from tests.support.sshd import free_port
from tests.support.waiting import wait_until


class Server:
    def __init__(self, logs, key):
        self.port, self.key, self.logs, self.ranks = free_port(), key, logs, []
        self.url = f"http://127.0.0.1:{self.port}"

    def client(self, key=None):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or self.key or "none", max_retries=0, timeout=120)

    def log(self, rank):
        return (self.logs / f"{self.port}-{rank}.log").read_text()

    def healthy(self):
        for rank, process in enumerate(self.ranks):
            assert process.poll() is None, self.log(rank)
        try:
            return bool(ApiClient(self.url).get("/health"))
        except ApiFailure:
            return False

    def metric(self, name):
        """The values of all its series."""
        text = ApiClient(self.url, self.key).get("/metrics")
        return [float(value) for value in re.findall(rf"^ddpctl_{re.escape(name)}(?:\{{.*\}})? (\S+)$", text, re.M)]

    def post(self, path, data):
        """The status and the body."""
        request = urllib.request.Request(self.url + path, data, {"Authorization": f"Bearer {self.key}"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()


@contextlib.contextmanager
def serving(folder, logs, *arguments, engines=("torch", "torch"), key=None, wait=True):
    server = Server(logs, key)
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(len(engines)),
        "DDPCTL_LINK_KEY": os.urandom(8).hex(),
        "OMP_NUM_THREADS": "1",
        "DDPCTL_API_KEY": key or "",
    }
    command = [sys.executable, "-m", "launcher.serve", f"--model={folder}", "--name=tiny", f"--port={server.port}"]
    try:
        for rank, engine in enumerate(engines):
            with open(logs / f"{server.port}-{rank}.log", "w") as log:
                argv = [*command, f"--engine={engine}", "--device=cpu", *arguments]
                env = {**environment, "RANK": str(rank)}
                server.ranks.append(subprocess.Popen(argv, env=env, stdout=log, stderr=subprocess.STDOUT))
        if wait:
            wait_until(server.healthy, "the server to be healthy", timeout=200)
        yield server
    finally:
        for process in server.ranks:
            process.kill()
            process.wait()

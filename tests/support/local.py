"""Projects whose hosts are all `local`, which need neither root nor sshd."""

import os
import subprocess
import sys
import textwrap

from tests.support.cluster import run
from tests.support.lab import CHECKOUT

TWO_HOSTS = 'hosts = ["local", "local"]\n'


class LocalProject:
    def __init__(self, folder, files, hosts=TWO_HOSTS):
        self.path = folder / "job"
        self.env = {**os.environ, "PYTHONPATH": str(CHECKOUT), "DDPCTL_HOME": str(folder / "state")}
        self.write({"hosts.toml": hosts, **files})

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def ddpctl(self, *words, cwd=".", **options):
        return run([sys.executable, "-m", "launcher", *words], cwd=self.path / cwd, env=self.env, text=True, **options)

    def popen(self, *words, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        argv = [sys.executable, "-m", "launcher", *words]
        return subprocess.Popen(argv, cwd=self.path, env=self.env, text=True, **options)

    def cause(self, *words):
        result = self.ddpctl("run", "--json", *words)
        assert result.returncode and result.json().get("cause"), result
        return result.json()["cause"]

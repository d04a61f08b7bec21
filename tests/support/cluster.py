"""Drives ddpctl as a user would: on namespace hosts, or without root on sshd on loopback."""

import itertools
import json
import os
import subprocess
import sys
import textwrap

from tests.support import lab, processes
from tests.support.needs import need, need_full_suite
from tests.support.sshd import Client, Sshd

NAMESPACES = "namespace hosts (Linux, root, iproute2 and sshd)"
# Through these a controller would reach the developer's own files.
PERSONAL = ("DDPCTL_HOME", "SSH_AUTH_SOCK", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")


class Result(subprocess.CompletedProcess):
    @property
    def output(self):
        return self.stdout + self.stderr

    def json(self):
        return json.loads(self.stdout)

    def __repr__(self):
        return f"exit code {self.returncode}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


def run(argv, *, check=False, timeout=180, input="", **options):
    done = subprocess.run(argv, input=input, capture_output=True, timeout=timeout, **options)
    result = Result(argv, done.returncode, done.stdout, done.stderr)
    assert not check or result.returncode == 0, f"{argv}: {result!r}"
    return result


def make_cluster(folder, hosts, **lab_options):
    need_full_suite("a cluster")
    if lab.available() and os.environ.get("DDPCTL_TEST_RIG") != "loopback":
        return LabCluster(folder, hosts, **lab_options)
    need(os.environ.get("DDPCTL_TEST_RIG") == "loopback" or not os.environ.get("CI"), NAMESPACES)
    need(not lab_options, NAMESPACES)
    return LoopbackCluster(folder, hosts)


class Cluster:
    """What the two rigs have in common. A host is given by its name, or by its number from 1."""

    python = sys.executable  # has torch, and every host can run it

    def __init__(self, folder, hosts):
        self.hosts = [f"node{number}" for number in range(1, hosts + 1)]
        self._folder = folder
        self._serial = itertools.count(1)

    def number(self, host):
        return host if isinstance(host, int) else self.hosts.index(host) + 1

    def project(self, files, name=None):
        """Write {path: text or bytes} to a new folder. Its name, and so the job's, is unique unless given."""
        serial = next(self._serial)
        project = self._folder / "projects" / str(serial) / (name or f"job{serial}")
        project.mkdir(parents=True)
        for path, content in files.items():
            (project / path).parent.mkdir(parents=True, exist_ok=True)
            (project / path).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return project

    def hosts_file(self, rest="", hosts=None):
        """The text of a hosts file that names the hosts and the python. `rest` continues its [defaults] table."""
        head = f"hosts = {json.dumps(hosts or self.hosts)}\n\n[defaults]\npython = {json.dumps(self.python)}\n"
        return f"{head}{textwrap.dedent(rest)}\n"

    def ddpctl(self, *args, **options):
        """Run ddpctl to its end. Options: cwd, env (added), input, timeout, check."""
        return self.run(sys.executable, "-m", "launcher", *args, **options)

    def popen(self, *args, cwd=None, env=None, **options):
        """Start ddpctl in a session of its own, with text pipes. The Popen's pid is ddpctl's."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {**pipes, "encoding": "utf-8", "errors": "replace", "start_new_session": True, **options}
        argv = self.command(sys.executable, "-m", "launcher", *args)
        return subprocess.Popen(argv, cwd=cwd or self._folder, env=self.environment(env), **options)

    def run(self, *argv, cwd=None, env=None, **options):
        """Run any program on the controller."""
        place = {"cwd": cwd or self._folder, "env": self.environment(env)}
        return run(self.command(*argv), encoding="utf-8", errors="replace", **place, **options)

    def on(self, host, script, *, root=False, check=True, **options):
        """Run a shell script on a host, as its user in its home, or as root."""
        argv = self.command_on(host, "sh", "-c", script, root=root)
        return run(argv, encoding="utf-8", errors="replace", check=check, **options)

    def environment(self, extra=None):
        inherited = {name: value for name, value in os.environ.items() if name not in PERSONAL}
        return {**inherited, "PYTHONPATH": str(lab.CHECKOUT), **(extra or {})}


class LabCluster(Cluster):
    def __init__(self, folder, hosts, **lab_options):
        super().__init__(folder, hosts)
        self.lab = lab.Lab().up(hosts, **lab_options)
        self.controller_home = self.lab.controller_home

    def address(self, host):
        return self.lab.lan(self.number(host))

    def home(self, host):
        """The host's home as the test sees it. What the test writes there belongs to root."""
        return self.lab.home(self.number(host))

    def processes(self, host):
        return self.lab.processes(self.number(host))

    def command(self, *argv):
        return self.lab.command(*argv)

    def command_on(self, host, *argv, root=False):
        number = self.number(host)
        if root:
            return self.lab.command_on(number, *argv)
        user = self.lab.user(number)
        become = ("setpriv", f"--reuid={lab.USER_ID}", f"--regid={lab.USER_ID}", "--clear-groups")
        variables = (f"HOME=/home/{user}", f"USER={user}", "PATH=/usr/local/bin:/usr/bin:/bin")
        return self.lab.command_on(number, *become, "env", "-i", "-C", f"/home/{user}", *variables, *argv)

    def down(self):
        self.lab.down()


class LoopbackCluster(Cluster):
    def __init__(self, folder, hosts):
        super().__init__(folder, hosts)
        self._client = Client(folder / "controller")
        self.controller_home = self._client.home
        self._servers = [Sshd(folder / name, self._client.public_key) for name in self.hosts]
        for name, server in zip(self.hosts, self._servers, strict=True):
            self._client.add(name, server)

    @property
    def lab(self):
        need(False, NAMESPACES)

    def address(self, host):
        return "127.0.0.1"

    def home(self, host):
        return self._server(host).home

    def processes(self, host):
        return [process for process in processes.every() if process.has_variable(self._server(host).mark)]

    def command(self, *argv):
        return ["env", *(f"{name}={value}" for name, value in self._client.variables.items()), *map(str, argv)]

    def command_on(self, host, *argv, root=False):
        need(not root, NAMESPACES)
        server = self._server(host)
        variables = [server.mark, "PATH=/usr/local/bin:/usr/bin:/bin", *map("=".join, server.variables.items())]
        return ["env", "-i", *variables, "sh", "-c", 'cd && exec "$@"', "sh", *map(str, argv)]

    def down(self):
        for host in self.hosts:
            self._server(host).stop()
            for process in self.processes(host):
                process.kill()

    def _server(self, host):
        return self._servers[self.number(host) - 1]

import itertools
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.contract.errors import Unreachable
from launcher.remote.ssh import Dialer
from tests.support.needs import need_program
from tests.support.sshd import Client, Sshd
from tests.support.waiting import wait_until


class Person:
    """Gives the listed replies in turn, and keeps what was asked and told."""

    def __init__(self, replies):
        self.replies, self.asked, self.told = list(replies), [], []

    def secret(self, question):
        self.asked.append(question)
        return self.replies.pop(0) if self.replies else ""

    def confirm(self, question):
        return self.secret(question) is True

    def tell(self, text):
        self.told.append(text)


class Site:
    """A user's ssh settings, servers on loopback, and a Dialer. With no `sit_down`, no one is at the terminal."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.client = Client(folder / "client")
        for name, value in self.client.variables.items():
            monkeypatch.setenv(name, value)
        for name in ("SSH_AUTH_SOCK", "SSH_ASKPASS", "SSH_ASKPASS_REQUIRE"):
            monkeypatch.delenv(name, raising=False)
        self.dialer = Dialer(None)
        self._serial = itertools.count()
        self._servers, self._helpers = [], []

    def server(self, *settings, authorized=None, **options):
        folder = self.folder / f"server{next(self._serial)}"
        self._servers.append(Sshd(folder, authorized or self.client.public_key, *settings, **options))
        return self._servers[-1]

    def host(self, name, *settings, server=None, known=True):
        server = server or self.server()
        self.client.add(name, server, *settings, known=known)
        return server

    def sit_down(self, *replies):
        person = Person(replies)
        self.dialer.close()
        self.dialer = Dialer(person)
        return person

    def start_agent(self, *keys):
        path = self.folder / "agent"
        self.helper(need_program("ssh-agent"), "-D", "-a", path)
        wait_until(path.exists, "the agent")
        self._monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        for key in keys:
            subprocess.run(["ssh-add", "-q", key], check=True)
        return path

    def helper(self, *argv):
        self._helpers.append(subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL))

    def output(self, channel):
        try:
            return b"".join(iter(channel.read, b""))
        finally:
            channel.close()

    def reach(self, target, server):
        """Checks that `target` leads to `server`, and says what carried it: "paramiko" or "ssh"."""
        channel = self.dialer.open(target, target, "pwd")
        assert os.path.samefile(self.output(channel).strip(), server.home), channel.error_text()
        return {"LibraryChannel": "paramiko", "SshChannel": "ssh"}[type(channel).__name__]

    def reach_all(self, servers):
        with ThreadPoolExecutor(len(servers)) as pool:
            return set(pool.map(self.reach, servers, servers.values()))

    def refusal(self, target):
        with pytest.raises(Unreachable) as raised:
            self.dialer.open("the-name", target, "true")
        [finding] = raised.value.findings
        assert finding.hosts == ("the-name",)
        assert finding.remedy
        return finding

    def close(self):
        self.dialer.close()
        for helper in self._helpers:
            helper.kill()  # ssh can miss a SIGTERM that comes just before it waits
            helper.wait()
        for server in self._servers:
            server.stop()


@pytest.fixture
def site(tmp_path_factory, monkeypatch, capfd):
    made = Site(tmp_path_factory.mktemp("s"), monkeypatch)  # a short path, because sockets live there
    yield made
    made.close()
    assert capfd.readouterr().err == ""


@pytest.fixture(params=["paramiko", "ssh"])
def carrier(request, site):
    """Runs a test on each of the two ways to a host."""
    if request.param == "ssh":
        site.client.config.write_text("Compression yes\nKexAlgorithms curve25519-sha256\n")
    return request.param

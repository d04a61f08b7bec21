"""A real sshd on loopback, and an ssh client with settings of its own. Neither needs root."""

import contextlib
import getpass
import itertools
import os
import shlex
import socket
import subprocess
from pathlib import Path

from tests.support import lab
from tests.support.leaks import OWNER_VARIABLE
from tests.support.needs import need, need_program, need_root
from tests.support.waiting import wait_until

# Each pytest worker has ports of its own, below those that the kernel hands out and those that jobs take.
_FIRST_PORT = 12_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1")[2:]) % 16 * 1000
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_port():
    """One that stays free until it is used, however late that is."""
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"no port is free from {_FIRST_PORT} on")


def make_key(path, kind="ed25519", passphrase=""):
    """Write a key pair and return its public line."""
    subprocess.run([need_program("ssh-keygen"), "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def _with_password(argv, password, shadow):
    """sshd checks /etc/shadow, so it gets one of its own in a mount namespace."""
    need_root()
    need(lab.available(), "root, to give an sshd a password file of its own")
    hashed = password and subprocess.check_output([need_program("openssl"), "passwd", "-6", password], text=True)
    shadow.write_text(f"root:{hashed.strip()}:20000::::::\n")
    return ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/shadow && exec "$@"', shadow, *argv]


class Sshd:
    """Lets the current user in, to a home of its own. `settings` are sshd_config lines, and win over the usual ones."""

    def __init__(self, folder, authorized, *settings, key_kinds=("ed25519",), password=None):
        self.home, self.log = folder / "home", folder / "sshd.log"
        self.authorized_keys = self.home / ".ssh/authorized_keys"
        self.authorized_keys.parent.mkdir(parents=True)
        self.authorized_keys.write_text(f"{authorized}\n")
        self.host_keys = {kind: make_key(folder / f"host_{kind}", kind) for kind in key_kinds}
        self.host_key = self.host_keys[key_kinds[0]]
        self.port = free_port()
        self.variables = {"HOME": str(self.home), OWNER_VARIABLE: os.environ.get(OWNER_VARIABLE, "none")}
        self.variables["DDPCTL_CLAIMS"] = str(self.home / ".claims")  # and not this machine's /tmp
        self.mark = f"TEST_HOST={folder}"
        lines = [
            *settings,
            *([] if password is None else ["PasswordAuthentication yes"]),
            *(f"HostKey {folder}/host_{kind}" for kind in key_kinds),
            f"ListenAddress 127.0.0.1:{self.port}",
            f"AuthorizedKeysFile {self.authorized_keys}",
            f"SetEnv {self.mark} " + " ".join(f"{name}={value}" for name, value in self.variables.items()),
            """ForceCommand cd && exec sh -c "$SSH_ORIGINAL_COMMAND" """,  # sshd starts in the real home
            *("PidFile none", "UsePAM no", "StrictModes no", "PermitUserRC no", "PermitRootLogin yes"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        ]
        (folder / "sshd_config").write_text("\n".join(lines) + "\n")
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        self.log.touch()
        argv = [need_program("sshd"), "-D", "-f", folder / "sshd_config", "-E", self.log]
        if password is not None:
            argv = _with_password(argv, password, folder / "shadow")
        self._process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True)
        wait_until(lambda: self._listening() or self._process.poll() is not None, "sshd to listen", interval=0.01)
        assert self._listening(), self.log.read_text()

    @property
    def known_hosts_line(self):
        return f"[127.0.0.1]:{self.port} {self.host_key}\n"

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _listening(self):
        return "Server listening" in self.log.read_text()


class Client:
    """A home with a key, and an `ssh` for PATH that reads its settings there: OpenSSH itself ignores $HOME."""

    def __init__(self, home):
        self.home, self.user = home, getpass.getuser()
        self.config, self.known_hosts, self.key = (home / ".ssh" / n for n in ("config", "known_hosts", "id_ed25519"))
        self.config.parent.mkdir(parents=True)
        self.config.touch()
        self.known_hosts.touch()
        self.public_key = make_key(self.key)
        settings = home / ".ssh/all"
        settings.write_text(
            f"Include {self.config}\nHost *\nUserKnownHostsFile {self.known_hosts}\nIdentityFile {self.key}\n"
        )
        (home / "bin").mkdir()
        (home / "bin/ssh").write_text(
            f'#!/bin/sh\nexec {shlex.join([need_program("ssh"), "-F", str(settings)])} "$@"\n'
        )
        (home / "bin/ssh").chmod(0o755)
        self.variables = {"HOME": str(home), "PATH": f"{home}/bin{os.pathsep}{os.environ['PATH']}"}

    def add(self, name, sshd, *settings, known=True):
        """Give `sshd` the alias `name`. `settings` are ssh_config lines."""
        lines = [f"Host {name}", *settings, "HostName 127.0.0.1", f"Port {sshd.port}"]
        self.config.write_text(self.config.read_text() + "\n".join(lines) + "\n")
        if known:
            self.known_hosts.write_text(self.known_hosts.read_text() + sshd.known_hosts_line)

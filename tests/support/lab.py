"""A cluster on one Linux machine: real sshd and real networks, with only the kernel in common.

A host has its own network, hostname, process table, /home, /tmp, /dev/shm and unprivileged user. It has a real
machine's traps too: a hostname that maps to 127.0.1.1 and that no peer can resolve, and a docker0 with the same
address as every other. It can run this Python, but cannot see this checkout. Nothing has a route out.

    python -m tests.support.lab up NAME [--hosts N] [--fast-link] [--resolvable] [--same-user] [--shell PATH]
    python -m tests.support.lab run NAME -- COMMAND...        on the controller, where `ssh node1` works
    python -m tests.support.lab on NAME HOST -- COMMAND...    as root on host number HOST
    python -m tests.support.lab cut|heal|reboot NAME HOST     HOST 0 is the controller (cut and heal only)
    python -m tests.support.lab down NAME

Needs root, iproute2 and OpenSSH's server and client.
"""

import argparse
import atexit
import functools
import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support import processes

STATE = Path(os.environ.get("DDPCTL_LAB_STATE", "/srv/ddpctl-lab"))  # hosts replace /tmp and /home
CHECKOUT = Path(__file__).resolve().parents[2]
USER_ID = 4100
CONTROLLER = 0
MAX_HOSTS = 253
INIT_NAME = "lab-init"

# What is to stay visible is parked under /run while the folders above it are covered.
BOOT = """set -e
hostname {hostname}
for file in hosts passwd shadow resolv.conf; do mount --bind {root}/etc/$file /etc/$file; done
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
{park}
mount -t tmpfs -o mode=755 tmpfs {checkout}
mount -t tmpfs -o mode=755 tmpfs /root
mount --bind {homes} /home
mount --bind {root}/tmp /tmp
mount -t tmpfs tmpfs /dev/shm
{restore}
{sshd} -f {root}/etc/sshd_config -E {root}/sshd.log
until grep -q 'Server listening' {root}/sshd.log; do sleep 0.01; done
touch {root}/booted
(exec -a {init} sleep infinity) &
wait
"""

SSHD_CONFIG = """HostKey {state}/host_key
PidFile none
UsePAM no
UseDNS no
StrictModes no
PasswordAuthentication no
Subsystem sftp internal-sftp
"""


def sh(*argv, input=None):
    subprocess.run([str(word) for word in argv], input=input, text=True, check=True)


def is_machinery(process):
    """Whether the process is part of a host itself, and not something that runs on one."""
    return INIT_NAME in process.command or (process.command.startswith("sshd") and "[listener]" in process.command)


@functools.cache
def available():
    if sys.platform != "linux" or os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter", "sshd"))):
        return False
    return (
        subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode == 0
    )


def clear_abandoned():
    """Take down the labs whose owners have died. A lab made by hand has no owner, and stays."""
    for file in STATE.glob("*/owner"):
        try:
            owner = processes.Process(*json.loads(file.read_text()))
        except (OSError, ValueError):
            continue
        if not owner.alive:
            Lab(file.parent.name).down()


def python_folders():
    """The folders that this interpreter needs, wherever a developer keeps them."""
    folders, link = {Path(sys.prefix), Path(sys.base_prefix), Path("/root/.pyenv")}, Path(sys.executable)
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        folders.add(link.parent.parent)
    covered = ("/home", "/tmp", "/root", CHECKOUT)
    return [f for f in folders if f.is_dir() and any(f.is_relative_to(top) for top in covered)]


class Lab:
    def __init__(self, name=None):
        self.name = name or f"t{os.getpid()}-{secrets.token_hex(3)}"
        if not re.fullmatch(r"[\w-]+", self.name):
            raise ValueError(f"a lab's name holds only letters, digits, - and _: {self.name!r}")
        self.state = STATE / self.name
        self.controller_home = self.state / "0/home/root"
        self._machines = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.down()

    @staticmethod
    def lan(host):
        return f"10.77.0.{host or 254}"

    @staticmethod
    def fast(host):
        return f"192.168.5.{host}"

    def user(self, host):
        return (self.state / str(host) / "etc/passwd").read_text().partition(":")[0]

    def home(self, host):
        """The home of the host's user, as seen from outside the host."""
        return self.state / str(host) / "home" / self.user(host)

    def up(
        self,
        hosts=2,
        *,
        fast_link=False,
        resolvable=False,
        same_user=False,
        shared_home=False,
        shell="/bin/bash",
        share=(),
        keep=False,
    ):
        """`share` names folders that hosts see at their own paths. With `keep`, the lab outlives this process."""
        if not 1 <= hosts <= MAX_HOSTS:
            raise ValueError(f"a lab has 1 to {MAX_HOSTS} hosts")
        clear_abandoned()
        self.state.mkdir(parents=True)  # fails if the name is taken
        try:
            if not keep:
                (self.state / "owner").write_text(json.dumps(processes.find(os.getpid())))
                atexit.register(self.down)
            users = {host: "ml" if same_user or shared_home else f"user{host}" for host in range(1, hosts + 1)}
            names = "".join(f"{self.lan(host)} node{host}\n" for host in users)
            names += f"{self.lan(CONTROLLER)} {socket.gethostname()}\n"
            self._wire(users, fast_link)
            self._write_etc(CONTROLLER, names * resolvable, f"root:x:0:0::{self.controller_home}:/bin/bash")
            self._write_ssh_settings(users)
            for host, user in users.items():
                account = f"{user}:x:{USER_ID}:{USER_ID}::/home/{user}:{shell}"
                self._write_etc(host, names if resolvable else f"127.0.1.1 node{host}\n", account)
                self._make_disk(host, shared_home, share)
            self._boot(*users)
        except BaseException:
            self.down()
            raise
        return self

    def command(self, *argv):
        """The argv that runs `argv` on the controller."""
        etc = self.state / "0/etc"
        enter = f'for f in hosts passwd resolv.conf; do mount --bind {etc}/$f /etc/$f; done; exec "$@"'
        return [
            *("ip", "netns", "exec", self._netns(CONTROLLER), "sh", "-c", enter, "sh"),
            *("env", "-u", "SSH_AUTH_SOCK", f"HOME={self.controller_home}", *map(str, argv)),
        ]

    def command_on(self, host, *argv):
        """The argv that runs `argv` as root on a host."""
        return ["nsenter", "-t", str(self._init(host).pid), "-n", "-u", "-m", "-p", *map(str, argv)]

    def processes(self, host):
        """What runs on a host besides the host itself. The pids are this machine's, not the host's."""
        return [process for process in self._inside([self._netns(host)]) if not is_machinery(process)]

    def cut(self, host):
        """Drop the host's packets silently, as a cable pulled from the switch does."""
        self._ip("switch", [f"link set {port} nomaster" for port in self._ports(host)])

    def heal(self, host):
        self._ip("switch", [f"link set {port} master {port.rstrip('0123456789')}" for port in self._ports(host)])
        for netns in self._namespaces():
            sh("ip", "-n", netns, "neigh", "flush", "all")

    def reboot(self, host):
        self._end_all([self._netns(host)])
        self._boot(host)

    def down(self):
        atexit.unregister(self.down)
        namespaces = self._namespaces()
        self._end_all(namespaces)
        while self._machines:
            self._machines.pop().wait()
        # Unchecked, because two test processes may clear the same abandoned lab at once.
        script = "".join(f"netns del {netns}\n" for netns in namespaces)
        subprocess.run(["ip", "-force", "-batch", "-"], input=script, text=True, capture_output=True)
        shutil.rmtree(self.state, ignore_errors=True)

    def _netns(self, member):
        return f"ddpctl-{self.name}.{member}"

    def _namespaces(self):
        return [path.name for path in Path("/run/netns").glob(self._netns("*"))]

    def _ports(self, host):
        return (self.state / str(host) / "ports").read_text().split()

    def _ip(self, member, lines):
        sh("ip", "-n", self._netns(member), "-batch", "-", input="\n".join(lines) + "\n")

    def _wire(self, hosts, fast_link):
        members = [CONTROLLER, *hosts]
        sh("ip", "netns", "add", self._netns("switch"))
        # Each host gets a small table of sockets (Linux 6.1), or each read of /proc/net/tcp walks the whole machine's.
        add = "echo 2048 2>/dev/null >/proc/sys/net/ipv4/tcp_child_ehash_entries; exec ip -batch -"
        names = "".join(f"netns add {self._netns(member)}\n" for member in members)
        sh("nsenter", f"--net=/run/netns/{self._netns('switch')}", "sh", "-c", add, input=names)
        switch = ["link add lan up type bridge", "link add fast up type bridge"]
        inside = {host: ["link set lo up"] for host in members}
        for host, lines in inside.items():
            links = [("lan", "eth0", self.lan(host))]
            if host != CONTROLLER:
                lines += ["link add docker0 up type bridge", "addr add 172.17.0.1/16 dev docker0"]
                links += [("fast", "bridge0", self.fast(host))] * fast_link
            for bridge, interface, address in links:
                switch.append(f"link add {bridge}{host} type veth peer {interface} netns {self._netns(host)}")
                switch.append(f"link set {bridge}{host} master {bridge} up")
                lines += [f"addr add {address}/24 dev {interface}", f"link set {interface} up"]
            (self.state / str(host) / "etc").mkdir(parents=True)
            (self.state / str(host) / "ports").write_text(" ".join(f"{link[0]}{host}" for link in links))
        self._ip("switch", switch)
        for host, lines in inside.items():
            self._ip(host, lines)

    def _write_ssh_settings(self, users):
        folder = self.controller_home / ".ssh"
        folder.mkdir(parents=True, mode=0o700)
        for key in (self.state / "host_key", folder / "id_ed25519"):
            sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", key)
        host_key = (self.state / "host_key.pub").read_text()
        (folder / "known_hosts").write_text("".join(f"{self.lan(host)} {host_key}" for host in users))
        (folder / "config").write_text(
            "".join(f"Host node{h} {self.lan(h)}\n  HostName {self.lan(h)}\n  User {u}\n" for h, u in users.items())
        )

    def _write_etc(self, host, names, account):
        etc = self.state / str(host) / "etc"
        (etc / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (etc / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        system = "root:x:0:0::/root:/bin/bash\nsshd:x:99:65534::/run/sshd:/usr/sbin/nologin\n"
        (etc / "passwd").write_text(f"{account}\n{system}")
        (etc / "shadow").write_text(f"{account.partition(':')[0]}:*:20000::::::\n")
        (etc / "sshd_config").write_text(SSHD_CONFIG.format(state=self.state))

    def _make_disk(self, host, shared_home, share):
        root, home = self.state / str(host), self.home(host)
        if shared_home and host > 1:
            (root / "home").symlink_to(self.state / "1/home")
        else:
            (home / ".ssh").mkdir(parents=True)
            shutil.copy(self.controller_home / ".ssh/id_ed25519.pub", home / ".ssh/authorized_keys")
            for path in (home, *home.rglob("*")):
                os.chown(path, USER_ID, USER_ID)
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        kept = list(enumerate(shlex.quote(str(folder)) for folder in sorted({*python_folders(), *map(Path, share)})))
        script = BOOT.format(
            hostname=f"node{host}",
            root=root,
            homes=root / "home",
            checkout=shlex.quote(str(CHECKOUT)),
            sshd=shutil.which("sshd"),
            init=INIT_NAME,
            park="\n".join(f"mount -o X-mount.mkdir --bind {folder} /run/kept/{n}" for n, folder in kept),
            restore="\n".join(f"mount -o X-mount.mkdir --bind /run/kept/{n} {folder}" for n, folder in kept),
        )
        (root / INIT_NAME).write_text(script)

    def _boot(self, *hosts):
        unshare = ["unshare", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        booting = {}
        for host in hosts:
            root = self.state / str(host)
            for name in ("booted", "sshd.log"):
                (root / name).unlink(missing_ok=True)
            with open(root / "boot.log", "ab") as log:
                booting[root] = subprocess.Popen(
                    ["ip", "netns", "exec", self._netns(host), *unshare, "bash", root / INIT_NAME],
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True,
                )  # fmt: skip
            self._machines.append(booting[root])
            (root / "pid").write_text(str(booting[root].pid))
        deadline = time.monotonic() + 60 + len(hosts)
        for root, machine in booting.items():
            while not (root / "booted").exists():
                if machine.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"host {root.name} did not boot: {(root / 'boot.log').read_text()}")
                time.sleep(0.01)

    def _init(self, host):
        pid = (self.state / str(host) / "pid").read_text()
        return processes.find(int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]))

    @staticmethod
    def _inside(namespaces):
        # By namespace and not by recorded pid, which after a restart of this machine may be a stranger's.
        def identity(path):
            try:
                status = os.stat(path)
            except OSError:
                return None
            return status.st_dev, status.st_ino

        wanted = {identity(f"/run/netns/{netns}") for netns in namespaces} - {None}
        members = [pid for pid in processes.pids() - {os.getpid()} if identity(f"/proc/{pid}/ns/net") in wanted]
        return list(filter(None, map(processes.find, members)))

    def _end_all(self, namespaces):
        deadline = time.monotonic() + 30
        while (running := self._inside(namespaces)) and time.monotonic() < deadline:
            # Oldest first: init takes all of its host down at once, so nothing there can react.
            for process in sorted(running, key=lambda process: process.started):
                if not process.command.startswith("unshare --uts"):  # it reaps init, and then ends
                    process.kill()
            time.sleep(0.01)


def main():
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["up", "run", "on", "cut", "heal", "reboot", "down"])
    parser.add_argument("name")
    parser.add_argument("host", type=int, nargs="?")
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--fast-link", action="store_true", help="add bridge0, 192.168.5.N, between the hosts")
    parser.add_argument("--resolvable", action="store_true", help="every machine resolves every hostname")
    parser.add_argument("--same-user", action="store_true", help="one user name and home path on all hosts")
    parser.add_argument("--shared-home", action="store_true", help="one home folder for all hosts, as with NFS")
    parser.add_argument("--shell", default="/bin/bash", help="the users' login shell")
    parser.add_argument("--share", action="append", default=[], metavar="FOLDER", help="let the hosts see it")
    options = vars(parser.parse_args(words[:split]))
    action, lab, host = options.pop("action"), Lab(options.pop("name")), options.pop("host")
    if lab.state.exists() == (action == "up") and action != "down":
        parser.error(f"the lab {lab.name} is {'already' if action == 'up' else 'not'} up")
    if action == "up":
        lab.up(**options, keep=True)
    elif action == "down":
        lab.down()
    elif action == "run":
        os.execvp("ip", lab.command(*words[split + 1 :]))
    elif host is None:
        parser.error(f"{action} needs a host number")
    elif action == "on":
        os.execvp("nsenter", lab.command_on(host, *words[split + 1 :]))
    else:
        getattr(lab, action)(host)


if __name__ == "__main__":
    main()

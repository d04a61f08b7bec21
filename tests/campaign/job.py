"""The job that the campaign runs. It takes its cues from a folder that all hosts share, and leaves evidence there.

RUN.ATTEMPT.RANK.lock    locked while that rank, or the daemon that it starts, is alive
RUN.ATTEMPT.RANK.lines   how many lines it has written
RUN.ATTEMPT.RANK.STAGE   it has got to that stage: started, running or terminated
overlap                  a process of another attempt was alive when a rank started
"""

import atexit
import fcntl
import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

FOLDER = sys.argv[1]
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
LIFE = f"{os.environ['TORCHELASTIC_RUN_ID']}.{ATTEMPT}."
MASTER = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def cue(name):
    try:
        with open(f"{FOLDER}/{name}") as file:
            return json.load(file)
    except FileNotFoundError:
        return None


def own_file(suffix):
    return os.open(f"{FOLDER}/{LIFE}{RANK}.{suffix}", os.O_WRONLY | os.O_CREAT)


def prove_alone():
    lock = own_file("lock")
    fcntl.flock(lock, fcntl.LOCK_EX)
    subprocess.Popen(["sleep", "600"], pass_fds=[lock], start_new_session=True)
    for name in os.listdir(FOLDER):
        if name.endswith(".lock") and not name.startswith(LIFE):
            with open(f"{FOLDER}/{name}") as other:
                try:
                    fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    with open(f"{FOLDER}/overlap", "a") as report:
                        print(name, "was held when", LIFE, RANK, "started", file=report)


def check_synced_data():
    if os.path.exists("data.bin"):
        with open("data.bin", "rb") as file:
            assert hashlib.sha256(file.read()).hexdigest() == SETTINGS["digest"], "the sync left a damaged file"


class Voice:
    def __init__(self):
        self.said, self.witness = 0, own_file("lines")

    def speak(self):
        for _ in range(SETTINGS["lines_per_step"]):
            os.write(1, f"line {ATTEMPT} {RANK} {self.said} {'x' * 80}.\n".encode())
            self.said += 1
            os.pwrite(self.witness, b"%10d" % self.said, 0)


class Sockets:
    """A full mesh whose members meet, block and die as Gloo's do."""

    def __init__(self):
        server = socket.create_server(("", 0))
        if RANK == 0:
            threading.Thread(target=self._introduce, args=(socket.create_server(MASTER),), daemon=True).start()
        self.store = socket.socket()
        while self.store.connect_ex(MASTER) and not time.sleep(0.1):  # one line, so that all stacks are alike
            pass
        self.store.sendall(b"%5d%5d" % (RANK, server.getsockname()[1]))
        addresses = json.loads(self._receive(self.store, 1000))
        self.peers = [self._guard(socket.create_connection, tuple(addresses[str(rank)])) for rank in range(RANK)]
        self.peers += [server.accept()[0] for _ in range(RANK + 1, WORLD)]

    def any(self, flag):
        for peer in self.peers:
            self._guard(peer.sendall, bytes([flag]))
        return flag | (b"\1" in [self._receive(peer, 1) for peer in self.peers])

    def close(self):
        for peer in self.peers:
            peer.close()

    def _introduce(self, server):
        self.clients, addresses = [], {}
        while len(addresses) < WORLD:
            client, (address, _) = server.accept()
            if hello := client.recv(10, socket.MSG_WAITALL):
                self.clients.append(client)
                addresses[int(hello[:5])] = (address, int(hello[5:]))
        for client in self.clients:
            client.sendall(json.dumps(addresses).encode().ljust(1000))

    def _receive(self, peer, size):
        data = b""
        while len(data) < size:
            if not (more := self._guard(peer.recv, size - len(data))):
                raise RuntimeError("Connection closed by peer")
            data += more
        return data

    def _guard(self, call, argument):
        try:
            return call(argument)
        except OSError:
            pass
        raise RuntimeError("Read error: Connection reset by peer")


class Gloo:
    def __init__(self):
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        dist.init_process_group("gloo")

    def any(self, flag):
        total = self.torch.tensor([int(flag)])
        self.dist.all_reduce(total)
        return bool(total)

    def close(self):
        self.dist.destroy_process_group()


def misbehave(stage, group=None):
    order = cue(f"order.{ATTEMPT}.{RANK}")
    kind = order["kind"] if order and order["stage"] == stage else None
    if kind == "linger":  # the culprit exits long after its victims
        atexit.register(time.sleep, 60)
        atexit.register(group.close)
    if kind in ("raise", "linger"):
        raise ValueError(f"planted in rank {RANK} with {os.environ['CAMPAIGN_SECRET']}")
    if kind in ("exit", "leave"):
        sys.exit(7 if kind == "exit" else 0)
    if kind in ("segfault", "kill"):
        os.kill(os.getpid(), signal.SIGSEGV if kind == "segfault" else signal.SIGKILL)
    if kind == "hang":
        time.sleep(600)


def on_sigterm(*_):
    own_file("terminated")
    misbehave("terminated")
    time.sleep(SETTINGS["slow_exit"])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def main():
    prove_alone()
    check_synced_data()
    voice = Voice()
    if SETTINGS["slow_exit"]:
        signal.signal(signal.SIGTERM, on_sigterm)
    own_file("started")
    voice.speak()
    while not cue("go"):
        time.sleep(0.1)
        voice.speak()
    misbehave("started")
    group = Gloo() if SETTINGS["gloo"] else Sockets()
    group.any(False)
    own_file("running")
    while True:
        voice.speak()
        misbehave("running", group)
        if group.any(bool(RANK == 0 and cue(f"finish.{ATTEMPT}"))):
            return group.close()
        time.sleep(0.15)


SETTINGS = cue("settings")
main()

"""Runs ddpctl commands on a lab's controller, each in a fork of one process: imports are most of a command's cost."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback

from tests.support.waiting import wait_until

_PRELOADED = (
    *(
        "launcher.cli.main",
        "launcher.cli.outcome",
        "launcher.ops.cluster",
        "launcher.ops.backends.ssh",
        "launcher.ops.launch.start",
    ),
    *("launcher.ops.runs.watch", "launcher.remote.ssh", "launcher.remote.ssh.library", "fabric"),
)


class Command:
    def __init__(self, base):
        self._base = base
        self._pid = int(wait_until(lambda: self._read("pid"), "the command to start", interval=0.01))

    @property
    def stdout(self):
        return self._read("out")

    @property
    def stderr(self):
        return self._read("err")

    @property
    def code(self):
        """None while it runs."""
        return int(text) if (text := self._read("code")) else None

    def wait(self, timeout=120):
        wait_until(lambda: self.code is not None, f"{self._base.name} to end", timeout)
        return self.code

    def kill(self):
        if self.code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def _read(self, suffix):
        try:
            return self._base.with_suffix(f".{suffix}").read_text(errors="replace")
        except FileNotFoundError:
            return ""


class Controller:
    def __init__(self, cluster, env):
        argv = cluster.command(sys.executable, "-m", __name__)
        self._server = subprocess.Popen(argv, stdin=subprocess.PIPE, text=True, env=cluster.environment(env))

    def start(self, args, project, base):
        """Its output goes to files named after `base`. Besides ddpctl's verbs there is `report`."""
        print(json.dumps([args, str(project), str(base)]), file=self._server.stdin, flush=True)
        return Command(base)

    def close(self):
        self._server.stdin.close()
        self._server.wait()


def _report():
    """`status` and `logs` over one set of connections."""
    from launcher.contract.records import to_data
    from launcher.ops.cluster import Cluster

    with Cluster() as cluster:
        status = cluster.status()
        blocks = list(cluster.logs()) if status.run else []
    log = "".join(f"[{each.host}:{each.source}] {line}\n" for each in blocks for line in each.text.splitlines())
    print(json.dumps({"status": to_data(status), "log": log}), flush=True)


def _execute(args, project, base):
    from launcher.cli.main import main

    os.setsid()
    os.chdir(project)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{base}.{suffix}", os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["ddpctl", *args]
    try:
        _report() if args == ["report"] else main()
    except SystemExit:
        raise
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _note(path, number):
    with open(path, "w") as file:
        file.write(str(number))


def _serve():
    for name in _PRELOADED:
        importlib.import_module(name)
    importlib.import_module("launcher.remote.bundle").archive()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        args, project, base = json.loads(line)
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            pid = os.fork() or _execute(args, project, base)
            _note(f"{base}.pid", pid)
            _note(f"{base}.code", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)


if __name__ == "__main__":
    _serve()

"""What torchrun starts for each worker. It runs the real rank, tags its lines, and records how it ended."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from typing import IO, NamedTuple

from launcher.contract import wording
from launcher.contract.history import Exited
from launcher.contract.records import to_data
from launcher.host.lines import LineCutter, secret_forms
from launcher.kube.pod import output
from launcher.kube.pod.records import STARTED, TAIL_BYTES, Settings

TAIL_SECONDS = 20.0


class Folder(NamedTuple):
    """The files through which one attempt's processes talk to the pod's first process."""

    scratch: str
    attempt: int

    def file(self, name: str) -> str:
        return os.path.join(self.scratch, f"{self.attempt}.{name}")


def accompany(settings: Settings, folder: Folder) -> None:
    rank = os.environ["RANK"]
    if not os.path.exists(folder.file("halting")):
        if os.environ["LOCAL_RANK"] == "0":
            output.note(*folder, STARTED + wording.ranks(settings.ranks(int(os.environ["GROUP_RANK"]))))
        exited = _Rank(settings, folder, rank).run()
        with open(folder.file(f"{rank}.new"), "w") as file:
            json.dump(to_data(exited), file)
        os.replace(folder.file(f"{rank}.new"), folder.file(f"{rank}.exit"))
    # If torchrun saw this rank end, it would end the others before they could say who failed first, and on pod 0
    # it would take the store away from ranks that still need it.
    while True:
        signal.pause()


class _Rank:
    def __init__(self, settings: Settings, folder: Folder, rank: str) -> None:
        self._settings, self._folder, self._rank = settings, folder, rank
        self._secrets = secret_forms(os.environ.get(name, "") for name in settings.secrets)
        self._tail: deque[tuple[float, bytes]] = deque(maxlen=200)

    def run(self) -> Exited:
        with open(self._folder.file("program")) as file:
            argv = json.load(file)
        hook = os.path.join(sys.argv[0], "launcher/host/hook")
        env = {
            "PYTHONFAULTHANDLER": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [hook, os.environ.get("PYTHONPATH")])),
            "DDPCTL_STACK_FILE": self._folder.file(self._rank),
            "TORCHELASTIC_RESTART_COUNT": str(self._folder.attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(self._settings.max_restarts),
        }
        try:
            child = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            self._keep(f"ddpctl could not start {argv[0]}: {error}\n".encode("utf-8", "replace"), True)
            return self._exited(127)
        pipes = (child.stdout, child.stderr)
        pumps = [threading.Thread(target=self._pump, args=(pipe, pipe is child.stderr)) for pipe in pipes]
        for pump in pumps:
            pump.start()
        child.wait()
        ended, halting = time.time(), os.path.exists(self._folder.file("halting"))
        for pump in pumps:
            pump.join(2)  # longer only if its descendants keep the pipes open
        return self._exited(child.returncode)._replace(time=ended, ended_by_us=halting)

    def _pump(self, pipe: IO[bytes], is_stderr: bool) -> None:
        cutter = LineCutter(self._secrets)
        while data := os.read(pipe.fileno(), 65536):
            self._keep(cutter.feed(data, time.monotonic()), is_stderr)
        self._keep(cutter.finish(), is_stderr)

    def _keep(self, lines: bytes, is_stderr: bool) -> None:
        if lines and is_stderr:
            self._tail.append((time.time(), lines[-TAIL_BYTES:]))
        output.write(self._folder.scratch, self._rank, self._folder.attempt, lines)

    def _exited(self, returncode: int) -> Exited:
        now = time.time()
        tail = [(at, text) for at, text in self._tail.copy() if returncode and at > now - TAIL_SECONDS]
        onsets = [at for at, text in tail if b"Traceback (most recent call last)" in text]
        names = {-number: number.name for number in signal.Signals}
        return Exited(
            time=now,
            source=self._rank,
            code=128 - returncode if returncode < 0 else returncode,
            signal=names.get(returncode),
            onset=onsets[-1] if onsets else None,
            stderr=b"".join(text for _, text in tail)[-TAIL_BYTES:].decode("utf-8", "replace"),
        )

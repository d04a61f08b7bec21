"""A pod's first process: `python runtime.zip pod SCRATCH TORCHRUN... -- PROGRAM...`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

from launcher.contract import wording
from launcher.contract.history import Exited
from launcher.contract.records import from_data
from launcher.host.sockets import connect, listen
from launcher.kube.pod import hub, output, records
from launcher.kube.pod.attempt import Attempt
from launcher.kube.pod.prepare import prepare
from launcher.kube.pod.rank import Folder, accompany
from launcher.kube.pod.records import Outcome, Report, Settings

TERMINATION_LOG = "/dev/termination-log"
_POD_0_LOST = Outcome("lost", (0,))


def main() -> None:
    role, *words = sys.argv[1:]
    settings = from_data(Settings, json.loads(os.environ[records.SETTINGS_VARIABLE]))
    if role == "rank":
        accompany(settings, Folder(words[0], int(words[1])))
    elif role == "smoke":
        from launcher.kube.pod.smoke import all_reduce

        all_reduce(words[0])
    else:
        split = words.index("--")
        report = Pod(settings, words[0], words[1:split], words[split + 1 :]).run()
        with contextlib.suppress(OSError), open(TERMINATION_LOG, "wb") as file:
            file.write(report.encode())
        codes = {"succeeded": 0, "failed": records.ALL_ENDING, "terminated": 128 + signal.SIGTERM}
        sys.exit(codes.get(report.outcome.kind, records.END_THE_REST))


class Pod:
    def __init__(self, settings: Settings, scratch: str, torchrun: list[str], program: list[str]) -> None:
        self._settings, self._scratch, self._torchrun, self._program = settings, scratch, torchrun, program
        self._index, self._token = int(os.environ["NODE_RANK"]), os.environ["DDPCTL_JOB_UID"]
        self._attempt = 0
        self._exits: tuple[Exited, ...] = ()
        self._terminated = False

    def run(self) -> Report:
        signal.signal(signal.SIGTERM, self._on_sigterm)
        if problem := prepare(self._settings.code) or self._open_hub():
            self._note(problem)
            return Report(Outcome("setup", (self._index,), problem))
        while True:
            self._exits = ()
            outcome = self._try_once()
            if outcome.kind not in ("failed", "lost") or self._attempt >= self._settings.max_restarts:
                return Report(outcome, self._attempt, self._exits)
            self._attempt += 1
            if self._index == 0:
                why = f"{self._settings.host(outcome.pods[0])} {'was lost' if outcome.kind == 'lost' else 'failed'}"
                self._note(f"{why}: restart {self._attempt} of {self._settings.max_restarts}")

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True

    def _note(self, text: str) -> None:
        output.note(self._scratch, self._attempt, text)

    def _open_hub(self) -> str | None:
        if self._index == 0:
            try:
                server = listen("", self._settings.hub_port)
            except OSError as error:
                return f"port {self._settings.hub_port} cannot be opened: {error.strerror}"
            threading.Thread(target=hub.serve, args=(server, self._settings, self._token), daemon=True).start()
        return None

    def _try_once(self) -> Outcome:
        while True:
            link = self._dial()
            if isinstance(link, Outcome):
                return link
            with link.socket:
                link.send("hello", token=self._token, index=self._index, attempt=self._attempt)
                message = self._await(link, "go")
                if isinstance(message, dict):
                    self._attempt = message["attempt"]
                    return self._work(link)
            if message.kind == "absent":
                names = wording.some([self._settings.host(index) for index in message.pods])
                self._note(f"gave up: {names} did not arrive in {wording.duration(self._settings.start_timeout)}")
            if message != _POD_0_LOST:  # which may have been the pod 0 that Kubernetes is replacing
                return message
            time.sleep(0.5)

    def _dial(self) -> hub.Link | Outcome:
        master, port = self._settings.master, self._settings.hub_port
        limit = wording.duration(self._settings.start_timeout)
        self._note(f"{records.WAITING}{master if self._index else 'all pods'}, up to {limit}")
        began, address, next_note = time.monotonic(), None, 30
        while not self._terminated:
            try:
                before, address = address, str(socket.getaddrinfo(master, port, type=socket.SOCK_STREAM)[0][4][0])
                if address != before and self._index:
                    self._note(f"{records.FOUND}{master} at {address}")
                link = hub.Link(connect(address, port, 3), self._settings.peer_timeout)
                if self._index:
                    self._note(f"{records.REACHED}{address} on port {port}")
                return link
            except OSError as error:
                waited = time.monotonic() - began
                what = f"at {address} did not answer on port {port}" if address else "did not resolve"
                if waited > self._settings.start_timeout:
                    detail = f"{master} {what} in {limit} ({error.strerror or error})"
                    self._note(f"gave up: {detail}")
                    return Outcome("port" if address else "dns", (self._index,), detail)
                if waited > next_note:
                    self._note(f"{records.WAITING}{master}, which {what} in {wording.duration(waited)}")
                    next_note *= 2
                time.sleep(min(2.0, 0.1 + waited / 20))
        return Outcome("terminated")

    def _work(self, link: hub.Link) -> Outcome:
        attempt = Attempt(
            self._settings, self._index, Folder(self._scratch, self._attempt), self._torchrun, self._program
        )
        try:
            message: hub.Message = {}
            while (state := attempt.state()) == "running" and not message and not self._terminated:
                message = link.receive(0.2)
            if state == "failed":
                link.send("failed")
            attempt.halt(look_first=state != "succeeded" and not self._terminated)
            self._exits = attempt.exits()
            if state == "failed" and (culprit := self._exits[0]):
                self._note(f"{wording.process(culprit.source)} exited with code {culprit.code}")
            if self._terminated:
                return Outcome("terminated")
            if message.get("kind") == "gone":
                return _POD_0_LOST
            link.send("ended")
            outcome = self._await(link, "outcome")
            assert isinstance(outcome, Outcome)
            return outcome
        finally:
            attempt.close()

    def _await(self, link: hub.Link, kind: str) -> hub.Message | Outcome:
        """The message of that kind, unless the attempt ends first."""
        while not self._terminated:
            message = link.receive(0.2)
            if message.get("kind") == "outcome":
                return from_data(Outcome, message["outcome"])
            if message.get("kind") == "gone":
                return _POD_0_LOST
            if message.get("kind") == kind:
                return message
        return Outcome("terminated")

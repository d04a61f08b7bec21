"""A pod's one log. Each line in it starts with its source: `[3] `, or after two restarts `[3/2] `."""

from __future__ import annotations

import os
import threading

from launcher.contract import pods, wording
from launcher.contract.history import Attempted, Begun, Condition, Dialled, Entry, Exited, Halting, Ordered, Spawned
from launcher.contract.pods import PodSettings
from launcher.contract.sources import is_rank
from launcher.host.supervisor.recorder import OWN_LOG


class PodLog:
    """Mirrors the supervisor's logs to stdout, with a note for each event that the controller looks for there."""

    def __init__(self, settings: PodSettings, index: int) -> None:
        self._settings, self._index = settings, index
        self._attempt = 0
        self._address: str | None = None
        self._started = self._hung = False
        self._writing = threading.Lock()

    def lines(self, source: str, lines: bytes) -> None:
        tag = (f"[{source}/{self._attempt}] " if self._attempt else f"[{source}] ").encode()
        data = memoryview(tag + lines[:-1].replace(b"\n", b"\n" + tag) + b"\n")
        with self._writing:  # a pipe keeps a write in one piece only up to 4 kB
            while data:
                data = data[os.write(1, data) :]

    def note(self, text: str) -> None:
        self.lines(OWN_LOG, text.encode("utf-8", "replace") + b"\n")

    def entry(self, entry: Entry) -> None:
        settings = self._settings
        if isinstance(entry, Begun):
            awaited = settings.master if self._index else "all pods"
            self.note(f"{pods.WAITING}{awaited}, up to {wording.duration(settings.start_timeout)}")
        elif isinstance(entry, Dialled):
            self._note_dial(entry)
        elif isinstance(entry, Ordered):
            self.lines(pods.ORDER_SOURCE, f"{entry}\n".encode())
        elif isinstance(entry, Attempted):
            self._attempt, self._started, self._hung = entry.attempt, False, False
        elif isinstance(entry, Spawned) and is_rank(entry.source) and not self._started:
            self._started = True
            self.note(pods.STARTED + wording.ranks(settings.ranks(self._index)))
        elif isinstance(entry, Exited) and entry.code and not entry.ended_by_us:
            self.note(f"{wording.process(entry.source)} exited with code {entry.code}")
        elif isinstance(entry, Halting) and entry.reason != "succeeded":
            self.note(f"{pods.WAITING}a restart" if entry.reason == "restart" else f"{pods.ENDING}its ranks")
        elif isinstance(entry, Condition) and entry.hung != self._hung:
            self._hung = entry.hung
            silence = wording.duration(settings.hang_after)
            self.note(f"{pods.HUNG}no rank has written anything for {silence}" if entry.hung else pods.SPOKE)

    def _note_dial(self, dialled: Dialled) -> None:
        master, port = self._settings.master, self._settings.hub_port
        if dialled.address not in (None, self._address) and self._index:
            self._address = dialled.address
            self.note(f"{pods.FOUND}{master} at {dialled.address}")
        if dialled.outcome != "ok":
            self.note(f"{pods.WAITING}{master}, which {dial_failure(dialled, port)} ({dialled.error})")
        elif self._index:
            self.note(f"{pods.REACHED}{dialled.address} on port {port}")


def dial_failure(dialled: Dialled, port: int) -> str:
    return f"at {dialled.address} did not answer on port {port}" if dialled.address else "did not resolve"

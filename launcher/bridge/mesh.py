"""This rank's connections to all the others. One failure ends them all, and every rank is told its reason."""

from __future__ import annotations

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable

from . import wire
from .layout import Layout
from .streams import Buffer, Frame, Streams

BEAT = 0.5
POLL = 0.1
# After this process was itself suspended, its threads need a moment to read what has come in.
POLLS_BEFORE_SILENT = 3


class BridgeError(RuntimeError):
    """The texts for a lost or silent peer are Gloo's, by which ddpctl tells the victims of a failure from its cause."""


@dataclass
class Wait:
    """One call's wait for other ranks."""

    key: str
    call: str
    timeout: float
    peers: Sequence[int]  # whose frames it lacks
    began: float = field(default_factory=time.monotonic)
    polls: int = 0


class Mesh:
    def __init__(self, layout: Layout, rank: int) -> None:
        self.layout, self.rank = layout, rank
        self.failure: str | None = None
        self.handlers: dict[str, Callable[[int, Frame], None]] = {"beat": self._on_beat, "abort": self._on_abort}
        self.waits: dict[str, Wait] = {}
        self.blocked_on: tuple[str, float] | None = None  # the key that the main thread waits for, and since when
        self.beats: dict[int, dict[str, Any]] = {}  # each peer's latest
        self.waited: Callable[[], float] = lambda: 0.0  # seconds spent waiting for the others to arrive
        self.ended = threading.Event()
        self._streams: dict[int, Streams] = {}
        self._queues: dict[tuple[int, str], queue.SimpleQueue[Frame]] = {}
        self._beaters: list[threading.Thread] = []

    def connect(self, timeout: float) -> None:
        """Open the streams, and wait until every rank has done so."""
        tls = wire.tls_context(self.layout.certificate, server=False)
        for peer in range(len(self.layout.hosts)):
            if peer != self.rank:
                try:
                    self._streams[peer] = Streams(self.layout, tls, self.rank, peer)
                except OSError as error:
                    raise self._unreachable(peer, "init_process_group", error) from None
                threading.Thread(target=self._read, args=(peer,), name="bridge reader", daemon=True).start()
                self._beaters.append(threading.Thread(target=self._beat, args=(peer,), name="bridge beat", daemon=True))
                self._beaters[-1].start()
        wait = Wait("", "init_process_group", timeout, ())
        while absent := [peer for peer, streams in self._streams.items() if streams.heard is None]:
            wait.peers = absent
            self.check(wait)
            time.sleep(0.01)

    def send(self, peer: int, key: str, call: str, text: str = "", data: Buffer = b"") -> None:
        try:
            self._streams[peer].send(key, text, data)
        except OSError as error:
            self.ended.wait(POLL)  # the peer may have said why it left
            raise self._unreachable(peer, call, error) from None

    def tell(self, peer: int, key: str, text: str, data: Buffer = b"") -> None:
        """Send what no call depends on. The peer may have left."""
        with contextlib.suppress(OSError):
            self._streams[peer].send(key, text, data)

    def receive(self, peer: int, wait: Wait) -> Frame:
        frames = self._queue(peer, wait.key)
        self.waits[wait.key] = wait
        try:
            while True:
                try:
                    return frames.get(timeout=POLL)
                except queue.Empty:
                    pass
                self.check(wait)  # not in an `except`, or `Empty` would be shown as the failure's cause
        finally:
            del self.waits[wait.key]

    def forget(self, peer: int, key: str) -> None:
        self._queues.pop((peer, key), None)

    def check(self, wait: Wait) -> None:
        """Raise if the wait can no longer end well."""
        wait.polls += 1
        now, limit = time.monotonic(), self.layout.peer_timeout
        for peer in wait.peers:
            streams, name = self._streams[peer], self.layout.name(peer)
            if streams.closed:
                if self._queue(peer, wait.key).empty():
                    raise self.fail(f"Connection closed by peer: {name} left before the end of {wait.call}")
            elif streams.heard and now - streams.heard > limit and wait.polls >= POLLS_BEFORE_SILENT:
                raise self.fail(f"Timed out waiting for {name} in {wait.call}: it has been silent for {limit:g} s")
            elif theirs := self._deadlock(wait, peer):
                ours = f"{self.layout.name(self.rank)} is in {wait.call}"
                raise self.fail(f"ranks wait for each other in different calls: {ours}, and {name} is in {theirs}")
        if self.failure:
            raise BridgeError(self.failure)
        if now - wait.began > wait.timeout:
            raise self.fail(f"Timed out waiting {wait.timeout:g} s for {self.names(self.lacking(wait))} in {wait.call}")

    def lacking(self, wait: Wait) -> list[int]:
        return [peer for peer in wait.peers if self._queue(peer, wait.key).empty()]

    def has_left(self, peer: int) -> bool:
        return self._streams[peer].closed

    def names(self, ranks: Iterable[int]) -> str:
        return ", ".join(map(self.layout.name, ranks))

    def fail(self, reason: str) -> BridgeError:
        """End the mesh. Returns the error to raise, which has the first reason that this rank learned of."""
        self.failure = self.failure or reason
        self.ended.set()
        return BridgeError(self.failure)

    def close(self) -> None:
        self.ended.set()
        deadline = time.monotonic() + 1
        for beater in self._beaters:
            beater.join(max(0.0, deadline - time.monotonic()))
        self.failure = self.failure or "the bridge is closed, because this process is exiting"
        for streams in self._streams.values():
            streams.close()

    def _queue(self, peer: int, key: str) -> queue.SimpleQueue[Frame]:
        return self._queues.get((peer, key)) or self._queues.setdefault((peer, key), queue.SimpleQueue())

    def _unreachable(self, peer: int, call: str, error: OSError) -> BridgeError:
        sign = "Timed out waiting for" if isinstance(error, socket.timeout) else "Connection closed by peer:"
        return self.fail(f"{sign} {self.layout.name(peer)} in {call} ({error})")

    def _read(self, peer: int) -> None:
        streams = self._streams[peer]
        try:
            for frame in streams.frames():
                if handler := self.handlers.get(frame.key):
                    handler(peer, frame)
                else:
                    self._queue(peer, frame.key).put(frame)
        finally:
            streams.closed = True

    def _beat(self, peer: int) -> None:
        streams = self._streams[peer]
        with contextlib.suppress(OSError):
            while True:
                streams.send("beat", json.dumps({"waited": self.waited(), "stuck": self._stuck()}))
                if self.ended.wait(BEAT):
                    break
            if self.failure:
                streams.send("abort", self.failure)

    def _on_beat(self, peer: int, frame: Frame) -> None:
        self.beats[peer] = json.loads(frame.text)

    def _on_abort(self, peer: int, frame: Frame) -> None:
        self.fail(frame.text)

    def _stuck(self) -> dict[str, Any] | None:
        """Describe the call that has blocked the main thread, without progress, for longer than `peer_timeout`."""
        key, since = self.blocked_on or ("", 0.0)
        wait = self.waits.get(key)
        if wait is None or time.monotonic() - max(since, wait.began) < self.layout.peer_timeout:
            return None
        return {"key": key, "call": wait.call, "lacking": self.lacking(wait)}

    def _deadlock(self, wait: Wait, peer: int) -> str | None:
        """Return the peer's call if it is stuck waiting for this rank, while this rank is stuck waiting for it."""
        ours, theirs = self._stuck(), self.beats.get(peer, {}).get("stuck")
        if not ours or not theirs or ours["key"] != wait.key or theirs["key"] == wait.key:
            return None
        return theirs["call"] if peer in ours["lacking"] and self.rank in theirs["lacking"] else None

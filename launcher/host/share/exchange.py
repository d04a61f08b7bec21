"""Both ends of the requests between hosts: for a listing, for a file's hashes, and for its blocks."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from launcher.contract.blocks import FileInfo, block_count, block_hash, hash_at, read_block
from launcher.contract.records import from_data
from launcher.contract.status import Endpoint
from launcher.host.net.sockets import Connect
from launcher.host.share.store import Store
from launcher.host.share.versions import Listing, Version
from launcher.host.transfer.draft import Damaged, Draft, draft_path
from launcher.host.transfer.peers import Peer, PeerError

CPU_SHARE = 0.05  # of the machine, for one copy while ranks run
_BEAT_EVERY = 16  # blocks


def cpu_time() -> float:
    """This thread's, or the whole process's on the Python 3.9 builds for macOS that cannot tell."""
    return getattr(time, "thread_time", time.process_time)()


class Pace:
    """Leaves the job most of the machine and the link, by resting between blocks while its ranks run."""

    def __init__(self, is_running: Callable[[], bool]) -> None:
        self._is_running = is_running
        self._wall, self._cpu = time.monotonic(), cpu_time()

    def rest(self) -> None:
        if self._is_running():
            worked, computed = time.monotonic() - self._wall, cpu_time() - self._cpu
            time.sleep(min(0.5, max(worked, computed / (CPU_SHARE * (os.cpu_count() or 1)) - worked)))
        self._wall, self._cpu = time.monotonic(), cpu_time()


class Offer:
    """Answers other hosts, from their own threads. It gives only files that are in `listing`."""

    def __init__(self, is_running: Callable[[], bool]) -> None:
        self.listing: Listing | None = None
        self.store: Store | None = None
        self._is_running = is_running
        self._hashes: dict[str, tuple[str, bytes]] = {}  # by name: a version's id, and its hashes
        self._hashing = threading.Lock()

    def answer(self, request: dict[str, Any]) -> Iterator[Mapping[str, object]]:
        if "name" not in request:
            yield {"listing": self.listing}
            return
        name, wanted = request["name"], request["id"]
        path, size = self._find(name, wanted)
        if "blocks" in request:
            for index in request["blocks"]:
                yield {"data": read_block(path, size, index)}
            return
        while not self._hashing.acquire(timeout=0.5):
            yield {}
        try:
            if self._hashes.get(name, ("", b""))[0] != wanted:
                yield from self._hash(name, wanted)
        finally:
            self._hashing.release()
        yield {"data": self._hashes[name][1]}

    def _hash(self, name: str, wanted: str) -> Iterator[Mapping[str, object]]:
        (path, size), hashes, pace = self._find(name, wanted), [], Pace(self._is_running)
        for index in range(block_count(size)):
            # The file is closed during each rest, because on Windows the job cannot replace one that is open.
            hashes.append(block_hash(read_block(path, size, index)))
            pace.rest()
            if len(hashes) % _BEAT_EVERY == 0:
                yield {}
        self._find(name, wanted)  # the job may have begun to write it again
        self._hashes[name] = wanted, b"".join(hashes)

    def _find(self, name: str, wanted: str) -> tuple[str, int]:
        held = self.store.files.get(name) if self.store else None
        is_file = held and held.version.exists and held.version.link is None
        if not (
            self.store and held and is_file and held.version.id == wanted and self.store.stamp_of(name) == held.stamp
        ):
            raise PeerError(f"its {name} has changed")
        return self.store.place_of(name), held.version.size


class Fetcher:
    """Asks other hosts, over one connection at a time."""

    def __init__(self, secret: str, timeout: float, is_running: Callable[[], bool], dial: Connect | None) -> None:
        self._secret, self._timeout, self._is_running, self._dial = secret, timeout, is_running, dial
        self._open: tuple[Endpoint, Peer] | None = None
        self.bytes = 0

    def listing(self, where: Endpoint) -> Listing | None:
        (frame,) = self._peer(where).ask({})
        return from_data(Listing, frame.head["listing"]) if frame.head["listing"] else None

    def stage(self, store: Store, name: str, version: Version, where: Endpoint) -> None:
        """Makes a finished draft of a version."""
        target = store.path_of(name)
        if version.link is not None:
            os.makedirs(store.drafts, exist_ok=True)
            _clear(draft_path(store.drafts, name))
            os.symlink(version.link, draft_path(store.drafts, name))
            return
        if os.path.islink(draft_path(store.drafts, name)):
            _clear(draft_path(store.drafts, name))
        peer, request, pace = self._peer(where), {"name": name, "id": version.id}, Pace(self._is_running)
        (frame,) = peer.ask(request)
        arriving = Draft(store.drafts, FileInfo(name, version.size, version.mode & 0o755, version.modified), target)
        missing = list(arriving.missing(frame.blob, pace.rest))
        indexes = iter(missing)
        for block in peer.ask({**request, "blocks": missing}) if missing else ():
            index = next(indexes, 0)
            arriving.write(index, hash_at(frame.blob, index), block.blob)
            self.bytes += len(block.blob)
            pace.rest()
        if next(indexes, None) is not None:
            raise Damaged(name)
        arriving.finish(durable=True)

    def interrupt(self) -> None:
        """From another thread, this ends the request that is under way."""
        if current := self._open:
            current[1].interrupt()

    def hang_up(self) -> None:
        was_open, self._open = self._open, None
        if was_open:
            was_open[1].close()

    def _peer(self, where: Endpoint) -> Peer:
        current = self._open
        if not current or current[0] != where:
            self.hang_up()
            current = self._open = where, Peer(where, self._secret, self._timeout, self._dial)
        return current[1]


def _clear(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)

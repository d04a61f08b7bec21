"""Both ends of the requests between hosts: for a listing, for a file's hashes, and for its blocks."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.contract.blocks import FileInfo, block_count, block_hash, hash_at, read_block
from launcher.contract.framing import Frame
from launcher.contract.records import from_data
from launcher.contract.status import Endpoint
from launcher.host.net.sockets import Connect
from launcher.host.share.pace import Pace
from launcher.host.share.store import Store
from launcher.host.share.versions import Listing, Version
from launcher.host.transfer.draft import Damaged, Draft, draft_path
from launcher.host.transfer.peers import Peer, PeerError


class Offer:
    """Answers other hosts, from their own threads. It gives only files that are in `listing`."""

    def __init__(self, pace: Pace) -> None:
        self.listing: Listing | None = None
        self.store: Store | None = None
        self._pace = pace
        self._hashes: dict[str, tuple[str, bytes]] = {}  # by name: a version's id, and its hashes
        self._hashing = threading.Lock()

    def answer(self, request: dict[str, Any]) -> Iterator[Mapping[str, object]]:
        if "name" not in request:
            yield {"listing": self.listing}
            return
        name, wanted = request["name"], request["id"]
        path, size = self._find(name, wanted)
        if "blocks" in request:
            rest = self._pace.begin()
            for index in request["blocks"]:
                yield {"data": read_block(path, size, index)}
                rest()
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
        (path, size), hashes, rest = self._find(name, wanted), [], self._pace.begin()
        for index in range(block_count(size)):
            # The file is closed during each rest, because on Windows the job cannot replace one that is open.
            hashes.append(block_hash(read_block(path, size, index)))
            rest()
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

    def __init__(self, secret: str, timeout: float, pace: Pace, dial: Connect | None) -> None:
        self._secret, self._timeout, self._pace, self._dial = secret, timeout, pace, dial
        self._open: tuple[Endpoint, Peer] | None = None
        self._answered = 0.0  # when the last request ended
        self.bytes = 0

    def listing(self, where: Endpoint) -> Listing | None:
        (frame,) = self._ask(where, {})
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
        request = {"name": name, "id": version.id}
        (frame,) = self._ask(where, request)
        arriving = Draft(store.drafts, FileInfo(name, version.size, version.mode & 0o755, version.modified), target)
        missing = list(arriving.missing(frame.blob, self._pace.begin()))
        indexes, rest = iter(missing), self._pace.begin(spares_link=True)
        for block in self._ask(where, {**request, "blocks": missing}) if missing else ():
            index = next(indexes, 0)
            arriving.write(index, hash_at(frame.blob, index), block.blob)
            self.bytes += len(block.blob)
            rest()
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

    def _ask(self, where: Endpoint, request: Mapping[str, object]) -> Iterator[Frame]:
        current = self._open
        # The other host closes a connection that stays idle, as it does while a large file is compared here.
        if not current or current[0] != where or time.monotonic() - self._answered > self._timeout / 2:
            self.hang_up()
            current = self._open = where, Peer(where, self._secret, self._timeout, self._dial)
        yield from current[1].ask(request)
        self._answered = time.monotonic()


def _clear(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)

"""A batch of files that is arriving on a host, which can pass each block on as soon as it has it."""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Iterator, Mapping, Sequence

from launcher.contract.blocks import FileInfo, Hashed, hash_at, read_block
from launcher.host.transfer.draft import Draft, drafts_in, inside
from launcher.host.transfer.peers import Peer, PeerError

Place = tuple[int, int]  # a file's index in its batch, and a block's in that file
TIME_TOLERANCE = 100  # nanoseconds; Windows keeps no finer times


def is_current(path: str, info: FileInfo) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    same_time = bool(info.modified) and abs(status.st_mtime_ns - info.modified) < TIME_TOLERANCE
    return stat.S_ISREG(status.st_mode) and status.st_size == info.size and same_time


class Inbox:
    def __init__(self, folder: str, files: Sequence[Hashed]) -> None:
        self.folder, self.files = folder, files
        self.targets = [inside(folder, file.info.name) for file in files]
        self.drafts = {
            index: Draft(drafts_in(folder), file.info, target)
            for index, (file, target) in enumerate(zip(files, self.targets))
            if not is_current(target, file.info)
        }
        self._missing = {
            (index, block) for index, draft in self.drafts.items() for block in draft.missing(files[index].hashes)
        }
        self._changed = threading.Condition()
        self._is_stuck = False

    def missing(self) -> list[Place]:
        return sorted(self._missing)

    def write(self, place: Place, data: bytes) -> None:
        index, block = place
        self.drafts[index].write(block, hash_at(self.files[index].hashes, block), data)
        with self._changed:
            self._missing.discard(place)
            self._changed.notify_all()

    def fetch(self, peer: Peer) -> Iterator[int]:
        """Takes the missing blocks from another host's inbox, and yields the size of each."""
        wanted = self.missing()
        for place, frame in zip(wanted, peer.ask({"blocks": wanted})):
            self.write(place, frame.blob)
            yield len(frame.blob)

    def set_stuck(self, is_stuck: bool) -> None:
        """Says whether more blocks are coming. If none are, hosts that wait for one are told so."""
        with self._changed:
            self._is_stuck = is_stuck
            self._changed.notify_all()

    def serve(self, wanted: Sequence[Sequence[int]]) -> Iterator[Mapping[str, object]]:
        for index, block in wanted:
            while not self._arrives((index, block)):
                yield {}
            path = self.drafts[index].path if index in self.drafts else self.targets[index]
            yield {"data": read_block(path, self.files[index].info.size, block)}

    def _arrives(self, place: Place) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: place not in self._missing or self._is_stuck, 0.5)
            if place in self._missing and self._is_stuck:
                raise PeerError("the host before it has not got the data")
            return place not in self._missing

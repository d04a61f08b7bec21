"""Writing the files that one host sends for a `pull`. A file gets its name only once it is whole."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from launcher.contract import wording
from launcher.contract.blocks import FileInfo, block_count, block_hash, block_size, blocks_of
from launcher.contract.errors import Finding
from launcher.contract.events import Listener, Progress
from launcher.contract.sync import plain_mode
from launcher.host.agent.calls.pull import Block, Closed, File, Item, Opened, Request
from launcher.host.transfer import draft
from launcher.host.transfer.draft import Damaged, Draft
from launcher.project import cache


class Receiver:
    """`origin` names the job and its workdir. Only a copy that came from there, and is unchanged, is overwritten."""

    def __init__(self, listener: Listener, host: str, target: Path, origin: str, places: Mapping[File, Path]) -> None:
        self._listener, self._host, self._target, self._origin = listener, host, target, origin
        self._places = {file.name: place for file, place in places.items()}
        self._drafts, self._aside = draft.drafts_in(str(target)), draft.aside_folder(str(target))
        self._record: dict[str, list[object]] = cache.load("pulled", str(target / host)) or {}
        self._draft: Draft | None = None
        self._intact = 0  # blocks of that draft
        self._is_cut_short = False
        self._total, self._done = sum(file.size for file in places), 0
        self._changing: list[str] = []
        self._cut_short: list[str] = []
        self._set_aside: list[str] = []
        self.unreadable: list[str] = []
        self.files = self.bytes = 0

    def room_needed(self, files: list[File]) -> int:
        """An old copy goes only when the new one is whole."""
        needed = [max(0, file.size - draft.size_of(self._draft_path(file))) for file in files]
        olds = [
            min(each, draft.size_of(str(self._places[file.name]))) for each, file in zip(needed, files, strict=True)
        ]
        return sum(needed) - sum(olds) + max(olds, default=0)

    def request(self, file: File) -> Request:
        return Request(file, [_hashes(str(self._places[file.name])), _hashes(self._draft_path(file))])

    def take(self, item: Item) -> None:
        if item.opened:
            self._open(item.opened)
        elif item.block:
            self._write(item.block)
        elif item.closed:
            self._close(item.closed)

    def close(self) -> None:
        """A draft that is under way stays, for the next pull to go on with."""
        self._listener(Progress(f"pulling from {self._host}", self._total, self._total))
        if self.files:
            cache.store("pulled", str(self._target / self._host), self._record)
        for message, remedy in self._warnings():
            self._listener(Finding(message, remedy, (self._host,), "warning"))

    def _open(self, opened: Opened) -> None:
        file = opened.file
        info = FileInfo(f"{self._host}/{file.name}", file.size, plain_mode(file.mode), file.modified)
        self._draft = Draft(self._drafts, info, str(self._places[file.name]))
        self._intact, self._is_cut_short = 0, opened.is_cut_short

    def _write(self, block: Block) -> None:
        assert self._draft
        try:
            if block.data:
                self._draft.write(block.number, block.hash, block.data)
            self._intact += bool(block.data) or self._draft.reuse(block.number, block.hash)
        except Damaged:  # the file has shrunk
            return
        self.bytes += len(block.data)
        self._done += block_size(self._draft.info.size, block.number)
        self._listener(Progress(f"pulling from {self._host}", min(self._done, self._total - 1), self._total))

    def _close(self, closed: Closed) -> None:
        arrived, self._draft, place = self._draft, None, self._places[closed.name]
        if arrived and closed.outcome == "whole" and self._intact == block_count(arrived.info.size):
            self._cut_short += [closed.name] * self._is_cut_short
            if not (self._is_cut_short and place.exists()):
                self._commit(arrived, closed.name, place)
                return
        elif closed.outcome == "unreadable":
            self.unreadable.append(closed.detail)
        elif closed.outcome != "gone":
            self._changing.append(closed.name)
        if arrived:
            arrived.discard()

    def _commit(self, arrived: Draft, name: str, place: Path) -> None:
        arrived.finish()
        is_foreign = os.path.lexists(place) and self._record.get(name) != self._stamp(place)
        if is_foreign and not (place.is_file() and draft.same_content(arrived.path, str(place))):
            draft.set_aside(str(place), self._aside, f"{self._host}/{name}")
            self._set_aside.append(name)
        draft.place(arrived.path, str(place))
        self._record[name] = self._stamp(place)
        self.files += 1

    def _stamp(self, place: Path) -> list[object]:
        status = place.lstat()
        return [self._origin, status.st_size, status.st_mtime_ns]

    def _draft_path(self, file: File) -> str:
        return draft.draft_path(self._drafts, f"{self._host}/{file.name}")

    def _warnings(self) -> Iterator[tuple[str, str]]:
        if self._changing:
            message = f"did not fetch {wording.some(self._changing)}: still being written. Any earlier copy is kept"
            yield message, "pull again when the job has finished writing"
        if self._cut_short:
            message = f"the host's {wording.some(self._cut_short)} ends too early. Any earlier copy is kept"
            yield message, "if the job is still saving, pull again later"
        if self._set_aside:
            message = f"{wording.some(self._set_aside)} replaced a file that this job's pulls did not write"
            yield message, f"what was there is now in {self._aside}; --to gives each job a folder of its own"


def _hashes(path: str) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return b"".join(map(block_hash, blocks_of(file, os.fstat(file.fileno()).st_size)))

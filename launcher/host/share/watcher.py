"""Noticing what the job writes. A change becomes a version only once the file has stopped changing."""

from __future__ import annotations

import os
import stat
import time
from typing import Callable, NamedTuple

from launcher.contract.sharing import is_under
from launcher.contract.sync import plain_mode
from launcher.host.share.resolve import HOLD
from launcher.host.share.saves import companions
from launcher.host.share.store import Held, Stamp, Store
from launcher.host.share.versions import DELETED, Listing, Version
from launcher.host.system.base import System
from launcher.host.transfer.formats import ends_of, is_whole, sample_of

SETTLE = 1.0
LONGEST_SAVE = 30 * 60.0


class _Change(NamedTuple):
    stamp: Stamp
    began: float
    last: float
    was_open: bool  # at the last look while the ranks were running


class Watcher:
    def __init__(self, store: Store, system: System, hub_time: Callable[[], float]) -> None:
        self._store, self._system, self._hub_time = store, system, hub_time
        self._changes: dict[str, _Change] = {}

    def begin(self) -> None:
        """Takes in what changed since the last run. A file that is missing now was not deleted by a job."""
        store, found = self._store, self._store.look()
        for name, held in list(store.files.items()):
            if not is_under(name, store.paths) or (held.stamp and not found.get(name)):
                del store.files[name]
        for name, stamp in found.items():
            if stamp != store.known_stamp(name):
                self._record(name, stamp, is_pending=store.in_use)
        store.in_use = True
        store.save()

    def look(self, *, is_running: bool, is_final: bool = False) -> None:
        """With `is_final` no rank is left, and no change is waited for."""
        store, now = self._store, time.monotonic()
        found = store.look()
        if store.is_wiped:
            return self.begin()
        changed = {
            name: found.get(name) for name in {*found, *store.files} if found.get(name) != store.known_stamp(name)
        }
        writing = self._system.files_being_written() if changed and not is_final else set()
        earlier, self._changes = self._changes, {}
        for name, stamp in changed.items():
            change = earlier.get(name) or _Change(stamp, now, now, False)
            is_open = bool(writing) and os.path.realpath(store.place_of(name)) in writing
            last = change.last if change.stamp == stamp else now
            change = _Change(stamp, change.began, last, is_open if is_running else change.was_open)
            is_settled = is_final or (not is_open and now - last >= SETTLE)
            if not (is_settled and self._record(name, stamp, was_open=change.was_open)):
                self._changes[name] = change
        if len(self._changes) < len(changed):
            store.save()

    def is_changing(self, name: str) -> bool:
        return name in self._changes

    def listing(self, round: str) -> Listing:
        """A file that never stops changing is no part of a save, and must not keep the others from travelling."""
        now, store = time.monotonic(), self._store
        busy = (
            name for name, each in self._changes.items() if now - each.began < (LONGEST_SAVE if each.was_open else HOLD)
        )
        versions = {name: held.version for name, held in store.files.items() if name not in self._changes}
        return Listing(versions, tuple(sorted(busy)), store.rejected, round)

    def _record(self, name: str, stamp: Stamp, *, was_open: bool = False, is_pending: bool = True) -> bool:
        store, now = self._store, self._hub_time()
        version = Version(store.writer, now, DELETED, {})
        if stamp:
            try:
                version = _described(version, name, store.place_of(name), was_open)
            except FileNotFoundError:
                return False
            version = version._replace(time=min(now, stamp[1] / 1e9 + now - time.time()))
        if held := store.files.get(name):
            old = held.version
            version = version._replace(
                time=max(version.time, old.time + 0.001),
                replaces={**old.replaces, old.writer: old.time},
                earlier_save=(old.save or old.earlier_save) if old.exists else "",
            )
        if store.stamp_of(name) != stamp:
            return False
        store.files[name] = Held(version if is_pending else version._replace(save=f"{version.id} {name}"), stamp)
        return True


def _described(version: Version, name: str, path: str, was_open: bool) -> Version:
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return version._replace(size=status.st_size, link=os.readlink(path), whole=True)
    with open(path, "rb") as file:
        head, tail = ends_of(file, status.st_size)
    whole = is_whole(name, status.st_size, head, tail)
    return version._replace(
        size=status.st_size,
        modified=status.st_mtime_ns,
        sample=sample_of(head, tail),
        mode=plain_mode(status.st_mode),
        whole=False if whole is None and was_open else whole,
        needs=companions(name, head, tail),
    )

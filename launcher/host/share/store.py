"""One host's shared files, and its record of which version each is."""

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

from launcher.contract.errors import Finding, Refused
from launcher.contract.records import from_data, to_data
from launcher.contract.sharing import is_under
from launcher.host.share.saves import UNNUMBERED, is_temporary, step_of
from launcher.host.share.versions import Rejection, Version
from launcher.host.transfer import draft

MAX_FILES = 100_000
FORGET_AFTER = 30 * 24 * 3600  # for deletions
REJECTIONS_KEPT = 10_000

Stamp = Optional[tuple[int, int]]  # a file's size and time on this disk, or None if there is no file


class Held(NamedTuple):
    version: Version
    stamp: Stamp


class Step(NamedTuple):
    """One file's change. New content is in a finished draft."""

    name: str
    before: Stamp
    version: Optional[Version]  # None to have neither the file nor a record of it
    aside: Optional[str]  # the folder that the old file goes to, if it is to be kept


class _Record(NamedTuple):
    writer: str
    files: dict[str, Held]
    rejected: tuple[Rejection, ...] = ()
    steps: tuple[Step, ...] = ()  # under way: after a power cut they are finished, so that no save stays half copied
    in_use: bool = False  # by a run that has not recorded what its ranks left


class Store:
    def __init__(self, workdir: str, paths: Sequence[str], owner: str) -> None:
        """`owner` tells apart the jobs and hosts that use one workdir."""
        self.workdir, self.paths = workdir, paths
        self._own = draft.draft_path(os.path.join(workdir, ".ddpctl", "shared"), owner)
        self.drafts, self._path = os.path.join(self._own, "partial"), os.path.join(self._own, "files.json")
        try:
            with open(self._path, encoding="utf-8") as file:
                record = from_data(_Record, json.load(file))
        except (FileNotFoundError, ValueError):
            record = _Record(os.urandom(6).hex(), {})
        self.writer, self.rejected, self.in_use = record.writer, record.rejected, record.in_use
        recent = time.time() - FORGET_AFTER
        self.files = {name: held for name, held in record.files.items() if held.stamp or held.version.time > recent}
        for step in record.steps:
            self._take(step)

    @property
    def is_wiped(self) -> bool:
        """Whether the record has gone, as when someone deleted the whole workdir."""
        return not os.path.exists(self._path)

    def path_of(self, name: str) -> str:
        """Refuses a name from another host that is outside the shared paths, or leads through a link in them."""
        draft.inside(self.workdir, name)
        parent = name.rpartition("/")[0]
        while is_under(parent, self.paths) and parent not in self.paths:
            if os.path.islink(os.path.join(self.workdir, parent)):
                raise Refused(Finding(f"{parent} is a link here, and a folder on another host"))
            parent = parent.rpartition("/")[0]
        if not is_under(name, self.paths):
            raise Refused(Finding(f"{name} is not in a shared path"))
        return self.place_of(name)

    def place_of(self, name: str) -> str:
        """A shared path that is a link out of the workdir stands for what it leads to, as in a queued run's copy."""
        path = os.path.join(self.workdir, name)
        if name in self.paths and os.path.islink(path):
            real = os.path.realpath(path)
            return path if real.startswith(os.path.join(os.path.realpath(self.workdir), "")) else real
        return path

    def stamp_of(self, name: str) -> Stamp:
        try:
            status = os.lstat(self.place_of(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)

    def known_stamp(self, name: str) -> Stamp:
        return self.files[name].stamp if name in self.files else None

    def look(self) -> dict[str, Stamp]:
        found: dict[str, Stamp] = {}
        for top in self.paths:
            for name in self._walk(top, top):
                found[name] = self.stamp_of(name)
                if len(found) > MAX_FILES:
                    raise Refused(Finding(f"the shared paths hold more than {MAX_FILES:,} files"))
        return found

    def save(self, steps: Sequence[Step] = ()) -> None:
        os.makedirs(self._own, exist_ok=True)
        record = _Record(self.writer, self.files, self.rejected[-REJECTIONS_KEPT:], tuple(steps), self.in_use)
        with open(f"{self._path}.new", "w", encoding="utf-8") as file:
            file.write(json.dumps(to_data(record)))
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{self._path}.new", self._path)

    def commit(self, steps: Sequence[Step]) -> None:
        if steps:
            self.save(steps)
        for step in steps:
            self._take(step)
        self.save()

    def remove_empty_saves(self) -> None:
        """A script would take an empty `step-200` for its newest checkpoint."""
        for top in self.paths:
            for folder, _, _ in os.walk(os.path.join(self.workdir, top), topdown=False):
                if step_of(os.path.relpath(folder, self.workdir).replace(os.sep, "/") + "/") != UNNUMBERED:
                    with contextlib.suppress(OSError):
                        os.rmdir(folder)

    def _walk(self, name: str, top: str) -> Iterator[str]:
        """A shared path may itself be a link to a folder. Links below it are shared as links."""
        path = self.place_of(name)
        try:
            mode = os.lstat(path).st_mode
            is_folder = stat.S_ISDIR(mode) or (name == top and os.path.isdir(path))
            children = os.listdir(path) if is_folder else []
        except (FileNotFoundError, NotADirectoryError):
            return
        if not is_folder and (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            yield name
        for child in children:
            if not is_temporary(child):
                yield from self._walk(f"{name}/{child}", top)

    def _take(self, step: Step) -> None:
        """Does nothing twice, and leaves a file alone that has changed since the step was planned."""
        name, version = step.name, step.version
        path, arrived = self.place_of(name), draft.draft_path(self.drafts, name)
        stamp, brings_a_file = self.stamp_of(name), bool(version and version.exists)
        if brings_a_file and not os.path.lexists(arrived):
            if version and stamp and stamp[0] == version.size:
                self.files[name] = Held(version, stamp)
            return
        if stamp not in (None, step.before):
            return
        if stamp and step.aside:
            with contextlib.suppress(FileNotFoundError):
                draft.set_aside(path, step.aside, name)
        if brings_a_file:
            draft.place(arrived, path)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
            self._remove_empty_parents(name, with_top=step.aside is not None)
        if version:
            self.files[name] = Held(version, self.stamp_of(name))
        else:
            self.files.pop(name, None)

    def _remove_empty_parents(self, name: str, *, with_top: bool) -> None:
        with contextlib.suppress(OSError):
            while is_under(name := name.rpartition("/")[0], self.paths) and (with_top or name not in self.paths):
                os.rmdir(os.path.join(self.workdir, name))

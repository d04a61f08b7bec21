"""A synced folder: what earlier syncs wrote there, and bringing it in line with a manifest."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from typing import NamedTuple

from launcher.contract.errors import Finding, Refused
from launcher.contract.sync import LINK, Aside, content_hash, plain_mode
from launcher.host.runs.rundir import BINARY, names_in, write_whole
from launcher.host.system.base import System

UNTOLD = ".untold"  # stands beside a folder of replaced files until a controller has told the user of them


class Known(NamedTuple):
    signature: str
    size: int
    modified: int
    written: bool  # by a sync. If not, the file was already there with the same content, and is never deleted


class Changes(NamedTuple):
    write: list[str]
    delete: list[str]
    set_aside: list[str]
    keep: list[str]


class Workdir:
    def __init__(self, system: System, path: str) -> None:
        self._system, self.path = system, path
        self.own = os.path.join(path, ".ddpctl")
        self.aside = os.path.join(self.own, "replaced", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        self._record = os.path.join(self.own, "sync.json")
        self._draft = os.path.join(self.own, "incoming")
        self._folders = {""}  # known to be real folders, not links
        self._receiving = False
        try:
            with open(self._record, encoding="utf-8") as file:
                stored = json.load(file)
            self.digest, self.known = stored["digest"], {name: Known(*row[:4]) for name, row in stored["files"].items()}
        except (OSError, ValueError, KeyError, TypeError):
            self.digest, self.known = None, {}

    def save(self, digest: str | None) -> None:
        self._clear_draft()
        write_whole(self._record, json.dumps({"digest": digest, "files": self.known}))

    def is_at(self, digest: str) -> bool:
        """Checks that the last sync brought this manifest, and that none of its files has changed since."""
        is_same = self.digest == digest and all(_same(known, self._stat(name)) for name, known in self.known.items())
        return is_same and not self.untold()

    def untold(self) -> tuple[Aside, ...]:
        replaced = os.path.dirname(self.aside)
        marks = sorted(name for name in names_in(replaced) if name.endswith(UNTOLD))
        folders = [os.path.join(replaced, name.removesuffix(UNTOLD)) for name in marks]
        return tuple(Aside(folder, _files_in(folder)) for folder in folders)

    def room_needed(self, manifest: dict[str, str], changes: Changes) -> int:
        """An old version goes only when the new one is whole."""
        sizes = [int(manifest[name].split(":")[1]) for name in changes.write if not manifest[name].startswith(LINK)]
        replaced = set(changes.write) - set(changes.set_aside)
        olds = [status.st_size for name in replaced & self.known.keys() if (status := self._stat(name))]
        deleted = sum(self.known[name].size for name in changes.delete)
        drafts = os.path.join(self.own, "partial")
        arrived = sum(os.path.getsize(os.path.join(drafts, name)) for name in names_in(drafts))
        return sum(sizes) - sum(olds) + max(olds, default=0) - deleted - arrived

    def compare(self, manifest: dict[str, str]) -> Changes:
        changes = Changes([], [], [], [])
        for name, known in list(self.known.items()):
            if name not in manifest:
                if known.written and self._in_real_folder(name) and self._holds(name, known.signature):
                    changes.delete.append(name)
                else:
                    del self.known[name]
        going = {name.casefold() for name in changes.delete}
        for name, signature in manifest.items():
            if name.casefold() in going and self._is_going(name, changes.delete):
                changes.write.append(name)
            else:
                self._compare(name, signature, changes)
        return changes

    def delete(self, name: str) -> None:
        os.remove(self._full(name))
        del self.known[name]
        with contextlib.suppress(OSError):
            while name := name.rpartition("/")[0]:
                os.rmdir(self._full(name))
                self._folders.discard(name)

    def set_aside(self, name: str) -> bool:
        """Moves a file aside. Returns False if there was none: a folder in the way may have gone with its last file."""
        self.known.pop(name, None)
        if self._stat(name) is None:
            return False
        target = os.path.join(self.aside, name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        open(self.aside + UNTOLD, "w").close()
        os.replace(self._full(name), target)
        self._folders = {""}
        return True

    def receive(self, name: str, signature: str, data: memoryview, last: bool) -> None:
        """Writes one piece of a file. The file changes only when its last piece has come."""
        self._make_folder(name.rpartition("/")[0])
        path = self._full(name)
        before = self.known.get(name)
        if signature.startswith(LINK):
            self._clear_draft()
            os.symlink(signature[len(LINK) :], self._draft)
            os.replace(self._draft, path)
        elif last and not self._receiving and not before:
            _write(path, os.O_EXCL, signature, data)
        else:
            if not self._receiving:
                self._clear_draft()
            _write(self._draft, os.O_APPEND, signature, data)
            self._receiving = not last
            if not last:
                return
            os.replace(self._draft, path)
        status = os.lstat(path)
        if before and status.st_mtime_ns // 10**9 == before.modified // 10**9 and name.endswith(".py"):
            # Python would take the old byte code for good: it compares whole seconds.
            os.utime(path, (status.st_atime, status.st_mtime + 1))
            status = os.lstat(path)
        self.known[name] = Known(signature, status.st_size, status.st_mtime_ns, True)

    def adopt(self, name: str, signature: str, draft: str) -> None:
        """Puts a large file in place, which has arrived block by block."""
        self._make_folder(name.rpartition("/")[0])
        os.replace(draft, self._full(name))
        status = os.lstat(self._full(name))
        self.known[name] = Known(signature, status.st_size, status.st_mtime_ns, True)

    def _is_going(self, name: str, deleted: list[str]) -> bool:
        """Whether a name leads to a file that is to be deleted, as it does on a disk that ignores letter case."""
        status = self._stat(name)
        twins = (self._stat(other) for other in deleted if other.casefold() == name.casefold())
        return status is not None and any(twin and os.path.samestat(status, twin) for twin in twins)

    def _compare(self, name: str, signature: str, changes: Changes) -> None:
        if not name or {"", ".", ".."} & set(name.split("/")) or name.split("/")[0] == ".ddpctl":
            raise Refused(Finding(f"{name!r} is not a path inside the workdir"))
        if problem := self._system.name_problem(name):
            raise Refused(Finding(f"{name} cannot exist here: {problem}", "rename it, or add it to [sync] exclude"))
        known, status = self.known.get(name), self._stat(name) if self._in_real_folder(name) else None
        if status is None:
            changes.write.append(name)
        elif known and known.signature == signature and _same(known, status):
            pass
        elif self._holds(name, signature) and _same_mode(signature, status):
            self.known[name] = Known(signature, status.st_size, status.st_mtime_ns, bool(known and known.written))
        elif (known and self._holds(name, known.signature)) or self._holds(name, signature):
            self.known[name] = known or Known(signature, -1, 0, False)
            changes.write.append(name)
        elif known and known.signature == signature and not name.endswith(".py"):
            changes.keep.append(name)  # the job may have written it: a checkpoint that began as ours
        else:
            changes.set_aside.append(name)
            changes.write.append(name)

    def _holds(self, name: str, signature: str) -> bool:
        """Checks whether the content is that of the signature."""
        status, known = self._stat(name), self.known.get(name)
        if status is None:
            return False
        if signature.startswith(LINK):
            return stat.S_ISLNK(status.st_mode) and os.readlink(self._full(name)) == signature[len(LINK) :]
        _, size, digest = signature.split(":")
        if known and _same(known, status):
            return known.signature.partition(":")[2] == f"{size}:{digest}"
        return stat.S_ISREG(status.st_mode) and status.st_size == int(size) and content_hash(self._full(name)) == digest

    def _in_real_folder(self, name: str) -> bool:
        folder = name.rpartition("/")[0]
        if folder not in self._folders:
            status = self._stat(folder) if self._in_real_folder(folder) else None
            if status is None or not stat.S_ISDIR(status.st_mode):
                return False
            self._folders.add(folder)
        return True

    def _make_folder(self, folder: str) -> None:
        if not self._in_real_folder(f"{folder}/"):
            self._make_folder(folder.rpartition("/")[0])
            if os.path.lexists(self._full(folder)):
                message = f"{self._full(folder)} is a link or a file here, but a folder in the project"
                raise Refused(Finding(message, f'rename it on the host, or add "{folder}/" to [sync] exclude'))
            os.mkdir(self._full(folder))

    def _clear_draft(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._draft)

    def _stat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._full(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _full(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}"


def _files_in(folder: str) -> tuple[str, ...]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return tuple(sorted(os.path.relpath(path, folder).replace(os.sep, "/") for path in paths) or names_in(folder))


def _same(known: Known, status: os.stat_result | None) -> bool:
    if status is None or (known.size, known.modified) != (status.st_size, status.st_mtime_ns):
        return False
    return _same_mode(known.signature, status)


def _same_mode(signature: str, status: os.stat_result) -> bool:
    if os.name == "nt" or signature.startswith(LINK):
        return True
    wanted, mode = int(signature[:3], 8), plain_mode(status.st_mode)
    # The host's umask may make any file private, but one that is to be private must be.
    return mode in (wanted, wanted & 0o700)


def _write(path: str, flag: int, signature: str, data: memoryview) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | BINARY | flag, int(signature[:3], 8))
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError as error:
        os.close(descriptor)
        os.remove(path)
        raise OSError(error.errno, error.strerror, path) from None
    os.close(descriptor)

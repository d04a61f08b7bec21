"""The claims on a host's GPUs: one locked file for each, in a folder that all users share.

A claim ends with its lock, and so with its holder. Each is a new file with a random name, directly in a folder with the
sticky bit, so no other user can replace it, delete it or take its name first. Others' files are untrusted input.
"""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time

from launcher.contract.plan import Plan
from launcher.contract.queue import MAX_TICKET, GpuClaim
from launcher.contract.records import from_data, to_data
from launcher.host.runs.rundir import BINARY, names_in
from launcher.host.system.base import System

FOLDER_VARIABLE = "DDPCTL_CLAIMS"
PREFIX = "ddpctl-claim-"
MAX_BYTES = 8192
MAX_TEXT = 100
CLOCK_STEP = 2.0  # two changes of a folder within this may leave it with the same time
KEEP_FOR = 365 * 24 * 3600  # a claim is dated ahead, since systems clear /tmp of files that are a few days old
# Not through a link, and without waiting for a FIFO's writer.
_CAREFULLY = os.O_RDONLY | BINARY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def shared_folder() -> str:
    # Not TMPDIR, which differs between users.
    usual = os.environ.get("PROGRAMDATA", r"C:\ProgramData") if os.name == "nt" else "/tmp"
    return os.environ.get(FOLDER_VARIABLE) or usual


def printable(text: str, most: int = MAX_TEXT) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[:most])


class Posted:
    """A claim of this process."""

    def __init__(self, path: str, descriptor: int) -> None:
        self.name = os.path.basename(path)
        self._path = path
        self._descriptor: int | None = descriptor

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            with contextlib.suppress(OSError):
                os.remove(self._path)


class Claims:
    def __init__(self, system: System, folder: str) -> None:
        self._system, self._folder = system, folder
        self._known: dict[str, GpuClaim | None] = {}  # None for a claim that has ended
        self._listed: dict[str, GpuClaim] = {}
        self._listed_at: float | None = None  # the folder's time, while `_listed` is up to date

    def post(self, claim: GpuClaim) -> Posted:
        os.makedirs(self._folder, exist_ok=True)
        path = os.path.join(self._folder, PREFIX + os.urandom(12).hex())
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | BINARY, 0o600)
        posted = Posted(path, descriptor)
        try:
            # In this order, a file that others can read is either locked or has ended.
            if not self._system.lock(descriptor):
                raise BlockingIOError(f"another process has locked {path}")
            os.write(descriptor, json.dumps(to_data(claim._replace(user=self._system.user()))).encode())
            os.chmod(path, 0o644)
            os.utime(path, (time.time() + KEEP_FOR,) * 2)
        except OSError:
            posted.close()
            raise
        return posted

    def listed(self) -> dict[str, GpuClaim]:
        """Lists by file name the claims that were live when they were last checked. Only new files are opened.

        While nothing changes, the result is the same object, and the folder is not read.
        """
        try:
            changed = os.stat(self._folder).st_mtime
        except OSError:
            return {}
        if changed == self._listed_at:
            return self._listed
        is_settled = time.time() - changed > CLOCK_STEP
        names = [name for name in names_in(self._folder) if name.startswith(PREFIX)]
        self._known = {name: self._known[name] for name in names if name in self._known}
        for name in names:
            if name not in self._known:
                self.is_live(name)
        self._listed = {name: claim for name, claim in self._known.items() if claim}
        self._listed_at = changed if is_settled and len(self._known) == len(names) else None
        return self._listed

    def live(self) -> list[GpuClaim]:
        checked_before = set(self._known)
        return [claim for name, claim in self.listed().items() if name not in checked_before or self.is_live(name)]

    def is_live(self, name: str) -> bool:
        """Checks a claim's lock, and deletes the file if it is one that this user's ended run left."""
        path = os.path.join(self._folder, name)
        try:
            descriptor = os.open(path, _CAREFULLY)
        except OSError:
            return False
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
                return False
            claim = self._known.get(name) or _parse(os.read(descriptor, MAX_BYTES), status.st_uid)
            is_live = not self._system.lock(descriptor, shared=True)
        except (OSError, ValueError, RecursionError):
            return False
        finally:
            os.close(descriptor)
        self._known[name] = claim if is_live else None
        if not is_live:
            self._listed_at = None
        if not is_live and claim.user == self._system.user():
            with contextlib.suppress(OSError):
                os.remove(path)
        return is_live


def claim_planned(system: System, plan: Plan) -> contextlib.ExitStack:
    """Claims a run's units, whether or not they are free, until the result is closed."""
    held, run, units = contextlib.ExitStack(), plan.run, plan.host.units
    if units:
        with contextlib.suppress(OSError):  # a full or read-only folder must not keep the run from starting
            claim = GpuClaim(run.job, run.run, units.numbers, trial=run.trial)
            held.callback(Claims(system, units.folder).post(claim).close)
    return held


def _parse(text: bytes, owner: int) -> GpuClaim:
    claim = from_data(GpuClaim, json.loads(text))
    ticket = claim.ticket and claim.ticket._replace(run=printable(claim.ticket.run))
    numbers = (*claim.units, claim.gpus, claim.trial or 0, *(ticket[:2] if ticket else ()))
    if not all(0 <= number <= MAX_TICKET for number in numbers):
        raise ValueError("a number is out of range")
    user = claim.user
    if os.name != "nt":
        from launcher.host.system.posix import user_name

        user = user_name(owner)
    return claim._replace(job=printable(claim.job), run=printable(claim.run), user=printable(user), ticket=ticket)

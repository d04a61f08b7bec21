"""A queued run's copy of the code borrows the rest of the workdir, such as data, and gives its results back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from launcher.contract.plan import Plan
from launcher.host.runs.rundir import names_in, take_lock
from launcher.host.system.base import System

OWN = frozenset({".ddpctl", "__pycache__"})
TURN_WAIT = 10.0


def link(origin: str, copy: str, skip: Sequence[str] = ()) -> list[str]:
    """Links whatever `origin` has and `copy` lacks. Returns the paths that it could not link."""
    failed = []
    for name in sorted(set(names_in(origin)) - OWN - set(skip)):
        source, target = os.path.join(origin, name), os.path.join(copy, name)
        if _is_code_folder(target):
            failed += link(source, target)
        elif not _symlink(source, target):
            failed.append(source)
    return failed


def unlink(origin: str, copy: str) -> None:
    """Removes what `link` made."""
    for name in set(names_in(copy)) - {".ddpctl"}:
        source, target = os.path.join(origin, name), os.path.join(copy, name)
        with contextlib.suppress(OSError):  # hosts that share the folder do this at once
            if _is_code_folder(target):
                unlink(source, target)
            elif os.path.islink(target) and os.readlink(target).removeprefix("\\\\?\\") == source:
                os.remove(target)


class Loan:
    """Made just before ranks start in the copy. It notes what the copy and the workdir hold at that time."""

    def __init__(self, system: System, plan: Plan) -> None:
        assert plan.host.origin
        self._system, self._origin, self._copy = system, plan.host.origin, plan.host.workdir
        self.renew()
        for name in plan.run.policy.shared:
            source, target = self._paths(name)
            # Other hosts would be sent a symbolic link, and not the file that it leads to.
            if os.path.islink(target) and os.path.isfile(source) and not os.path.islink(source):
                with contextlib.suppress(OSError):
                    os.remove(target)
                    os.link(source, target)
        self._before = {name: tuple(map(_stamp, self._paths(name))) for name in self._walk("")}

    def renew(self) -> None:
        """Links what the workdir has gained while the run waited."""
        link(self._origin, self._copy)

    def give_back(self) -> None:
        """Moves what the job wrote into the workdir. A path that has changed there meanwhile stays in the copy."""
        with contextlib.suppress(OSError):
            # Hosts that share the folder take turns.
            turn = take_lock(self._system, os.path.join(self._copy, ".ddpctl", "give-back.lock"), TURN_WAIT)
            if turn is not None:
                self._give_back("")
                os.close(turn)

    def _give_back(self, folder: str) -> None:
        for name in self._names(folder):
            source, target = self._paths(name)
            with contextlib.suppress(OSError):
                if _is_code_folder(target) and (name in self._before or os.path.isdir(source)):
                    self._give_back(name)
                elif not os.path.islink(target):
                    self._move(name)

    def _move(self, name: str) -> None:
        source, target = self._paths(name)
        source_before, target_before = self._before.get(name, (None, None))
        if os.path.exists(source) and os.path.samefile(source, target):
            os.remove(target)
        elif _stamp(target) != target_before and _stamp(source) == source_before:
            os.makedirs(os.path.dirname(source), exist_ok=True)
            os.replace(target, source)
        _symlink(source, target)  # `on_exit` runs in the copy

    def _paths(self, name: str) -> tuple[str, str]:
        return os.path.join(self._origin, name), os.path.join(self._copy, name)

    def _names(self, folder: str) -> list[str]:
        return [os.path.join(folder, name) for name in set(names_in(self._paths(folder)[1])) - OWN - {".venv"}]

    def _walk(self, folder: str) -> Iterator[str]:
        for name in self._names(folder):
            yield name
            if _is_code_folder(self._paths(name)[1]):
                yield from self._walk(name)


def _symlink(source: str, target: str) -> bool:
    with contextlib.suppress(OSError):  # it is there already, or Windows forbids links
        os.symlink(source, target, os.path.isdir(source))
    return os.path.lexists(target)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_code_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path) and not os.path.exists(os.path.join(path, "pyvenv.cfg"))

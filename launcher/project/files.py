"""The files that make up the project."""

import functools
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from launcher.config.model import Sync
from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.sharing import is_under
from launcher.project.ignores import Ignores, SyncPatterns

NEVER = frozenset({".git", ".ddpctl", "__pycache__", ".DS_Store"})
TEMPORARY = ".ddpctl-"  # begins the names of files that ddpctl makes for a moment
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
MIN_FILE_LIMIT = 200_000


class File(NamedTuple):
    name: str  # relative, with forward slashes
    status: os.stat_result
    link: str | None = None  # a symlink's target


def scan(project: Path, sync: Sync) -> list[File]:
    """Lists the files to sync, by name. Refuses a data-sized tree without walking all of it."""
    most_files = max(MIN_FILE_LIMIT, sync.max_size // 5000)
    files: list[File] = []
    total, deadline = 0, None
    try:
        for file in _walk(project, "", Ignores.above(project), SyncPatterns(sync), False):
            files.append(file)
            total += file.status.st_size
            if total > sync.max_size or len(files) > most_files:
                deadline = deadline or time.monotonic() + 0.5  # a little longer, to see what is big
                if time.monotonic() > deadline:
                    break
    except OSError as error:
        raise unreadable(error) from None
    if deadline:
        raise Refused(_too_big(files, total, sync))
    return sorted(files, key=lambda file: file.name)


def leaves_out(project: Path, sync: Sync, names: Iterable[str]) -> tuple[str, ...]:
    """Picks the files that a scan would pass over, whether or not the project has them."""
    patterns = SyncPatterns(sync)

    @functools.cache
    def rules_in(folder: str) -> Ignores | None:
        """None if the folder itself is left out."""
        outer = rules_in(_folder_of(folder[:-1])) if folder else Ignores.above(project)
        if outer is None or (folder and _is_named(folder, outer, patterns)):
            return None
        own = project / folder / ".gitignore"
        return outer.within(folder, own) if own.is_file() else outer

    def is_left_out(name: str) -> bool:
        if is_under(name, sync.shared):
            return True
        ignores = rules_in(_folder_of(name))
        return (ignores is None or _is_named(name, ignores, patterns)) and not patterns.include.verdict(name)

    return tuple(filter(is_left_out, names))


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _is_named(path: str, ignores: Ignores, patterns: SyncPatterns) -> bool:
    excluded = patterns.exclude.verdict(path)
    return ignores.ignores(path) if excluded is None else excluded


def unreadable(error: OSError) -> Refused:
    return Refused(Finding(f"cannot read {error.filename}: {error.strerror}", "mend it, or add it to [sync] exclude"))


def _walk(project: Path, folder: str, ignores: Ignores, patterns: SyncPatterns, ignored: bool) -> Iterator[File]:
    try:
        with os.scandir(project / folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except PermissionError:
        if ignored:  # it is walked only in case an `include` matches below it
            return
        raise
    if folder and _is_environment(project / folder, entries):
        return
    if ".gitignore" in entries and entries[".gitignore"].is_file():
        ignores = ignores.within(folder, project / folder / ".gitignore")
    for name, entry in entries.items():
        if name in NEVER or name.startswith(TEMPORARY) or folder + name in patterns.shared:
            continue
        is_folder = entry.is_dir(follow_symlinks=False)
        path = f"{folder}{name}/" if is_folder else folder + name
        left_out = ignored or _is_named(path, ignores, patterns)
        if is_folder:
            if not left_out or patterns.may_include_from(path):
                yield from _walk(project, path, ignores, patterns, left_out)
        elif (not left_out or patterns.include.verdict(path)) and (file := _describe(entry, path)):
            yield file


def _is_environment(folder: Path, entries: dict[str, os.DirEntry[str]]) -> bool:
    """Whether a folder is a venv, a conda environment, or the workdir of a local host."""
    marked = any(mark in entries for mark in _ENVIRONMENT_MARKS)
    return marked or (".ddpctl" in entries and (folder / ".ddpctl/sync.lock").exists())


def _describe(entry: os.DirEntry[str], path: str) -> File | None:
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    if not stat.S_ISLNK(status.st_mode):
        return File(path, status) if stat.S_ISREG(status.st_mode) else None
    if any(os.path.exists(os.path.join(entry.path, mark)) for mark in _ENVIRONMENT_MARKS):
        return None
    return File(path, status, os.readlink(entry.path))


def _too_big(files: list[File], total: int, sync: Sync) -> Finding:
    by_size = total > sync.max_size
    weights: Counter[str] = Counter()
    for file in files:
        top, slash, _ = file.name.partition("/")
        alone = by_size and file.status.st_size > total / 20
        weights[file.name if alone else top + slash] += file.status.st_size if by_size else 1
    show = wording.size if by_size else lambda count: wording.counted(int(count), "file")
    heaviest = weights.most_common(5)
    biggest = ", ".join(f"{name} ({show(weight)})" for name, weight in heaviest if weight >= heaviest[0][1] / 100)
    limit = f"the sync's limit of {wording.size(sync.max_size)}" if by_size else "a sync should carry"
    return Finding(
        f"the project holds at least {show(total if by_size else len(files))}, more than {limit}. Biggest: {biggest}",
        "leave data out with .gitignore or [sync] exclude, or raise [sync] max_size",
    )

"""The project's files with their signatures. Hashes are cached, so an unchanged file is not read again."""

import hashlib
import json
import os
import time
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.config.model import Config, Sync
from launcher.contract.errors import Refused
from launcher.contract.sharing import is_under
from launcher.contract.sync import LINK, content_hash, plain_mode
from launcher.project import cache
from launcher.project.files import File, scan, unreadable


@dataclass(frozen=True)
class Manifest:
    project: Path
    files: dict[str, File]
    signatures: dict[str, str]
    settings: Sync

    @cached_property
    def _text(self) -> bytes:
        return json.dumps(self.signatures).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._text).hexdigest()

    @cached_property
    def packed(self) -> bytes:
        return zlib.compress(self._text, 1)

    def has_changed(self, name: str) -> bool:
        """Whether a file is no longer as the scan found it."""
        try:
            return stamp(os.stat(self.project / name)) != stamp(self.files[name].status)
        except OSError:
            return True

    def has(self, name: str) -> bool:
        """Whether a file or folder of this name arrives on the hosts, perhaps through a link."""
        parts = Path(os.path.normpath(name)).parts
        if any("/".join(parts[:end]) in self.files for end in range(1, len(parts) + 1)):
            return True
        return any(file.startswith("/".join(parts) + "/") for file in self.files)


def stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def take_manifest(project: Path, sync: Sync) -> Manifest:
    files = scan(project, sync)
    before: dict[str, list[str]] = cache.load("hashes", str(project)) or {}
    after, signatures = {}, {}
    # A file could change again within one tick of the file system's clock, and keep its stamp.
    settled = time.time() - 0.05
    for name, status, link in files:
        if link is not None:
            signatures[name] = LINK + link
            continue
        known = before.get(name)
        if not known or known[0] != stamp(status):
            digest = _hash(f"{project}/{name}")
            known = [stamp(status), digest] if digest else None
        if known:
            signatures[name] = f"{plain_mode(status.st_mode):o}:{status.st_size}:{known[1]}"
            if status.st_ctime < settled - (0 if status.st_ctime_ns % 10**9 else 2):
                after[name] = known
    if after != before:
        cache.store("hashes", str(project), after)
    return Manifest(project, {file.name: file for file in files if file.name in signatures}, signatures, sync)


def _hash(path: str) -> str | None:
    try:
        return content_hash(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(error) from None


def left_out(config: Config, path: str) -> bool:
    """Whether the project has this path, and a sync does not carry it."""
    if os.path.isabs(path) or ".." in Path(path).parts or not os.path.exists(config.project / path):
        return False
    if is_under(path, config.sync.shared):  # `include` would not bring it back
        return False
    if path.endswith("/") and not any((config.project / path).glob("*.py")):  # as with the folder that wandb writes
        return False
    try:
        return not take_manifest(config.project, config.sync).has(path)
    except Refused:
        return False

"""A model's files on this host."""

from __future__ import annotations

import hashlib
import os
import shutil

from launcher.contract.checkpoint import Checkpoint, read_checkpoint
from launcher.contract.errors import Finding, Refused
from launcher.contract.wording import size
from launcher.host.session import Session

_UNFINISHED = ".part"
_SPARE = 100 * 10**6  # for the run's logs


def locate(session: Session, path: str) -> str | None:
    folder = session.folder(path)
    return folder if os.path.isdir(folder) else None


def describe(session: Session, folder: str) -> Checkpoint:
    try:
        return read_checkpoint(folder)
    except (OSError, ValueError) as error:
        raise Refused(Finding(f"cannot read the model in {folder}: {error}", "copy it there again")) from None


def prepare(session: Session, place: list[str], sizes: dict[str, int]) -> dict[str, tuple[int, str]]:
    """Makes room for these files. Returns those still to send, with the length and SHA-256 of what has arrived."""
    folder = _inside_store(session, place)
    os.makedirs(folder, exist_ok=True)
    wanted = [name for name in sizes if _size(_inside_store(session, [*place, name])) != sizes[name]]
    arrived = {name: _digest(os.path.join(folder, name + _UNFINISHED)) for name in wanted}
    needed = sum(sizes[name] - arrived[name][0] for name in wanted)
    if needed and shutil.disk_usage(folder).free < needed + _SPARE:
        _drop_unneeded(folder, set(sizes))
        free = shutil.disk_usage(folder).free
        if free < needed + _SPARE:
            message = f"its part of the model needs {size(needed + _SPARE)} more on disk, and {size(free)} is free"
            remedy = f"free some space, or lower its `layers`; models that were sent earlier are in {_store(session)}"
            raise Refused(Finding(message, remedy))
    return arrived


def write(session: Session, place: list[str], offset: int, last: bool) -> None:
    path = _inside_store(session, place)
    with open(path + _UNFINISHED, "r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(session.blob)
        if last:
            file.flush()
            os.fsync(file.fileno())  # a finished file is trusted by its size, even after a power cut
    if last:
        os.replace(path + _UNFINISHED, path)


def _store(session: Session) -> str:
    return os.path.join(session.state, "models")


def _inside_store(session: Session, place: list[str]) -> str:
    if any(name in ("", ".", "..") or os.path.basename(name) != name for name in place):
        raise Refused(Finding(f"{place} is no place for a model's file"))
    return os.path.join(_store(session), *place)


def _drop_unneeded(folder: str, names: set[str]) -> None:
    """This model's other versions, and layers from other splits."""
    for version in os.scandir(os.path.dirname(folder)):
        if version.path != folder:
            shutil.rmtree(version.path, ignore_errors=True)
    for entry in os.scandir(folder):
        if entry.name.removesuffix(_UNFINISHED) not in names:
            os.remove(entry.path)


def _size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.exists(path) else None


def _digest(path: str) -> tuple[int, str]:
    hashed, length = hashlib.sha256(), 0
    if os.path.exists(path):
        with open(path, "rb") as file:
            while data := file.read(2**20):
                hashed.update(data)
                length += len(data)
    return length, hashed.hexdigest()

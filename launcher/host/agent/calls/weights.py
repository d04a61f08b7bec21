"""A model's files on this host."""

import os
import shutil
from typing import Optional

from launcher.contract.checkpoint import Checkpoint, adapter_remedy, read_checkpoint
from launcher.contract.errors import Finding, Refused
from launcher.contract.wording import size
from launcher.host.agent.session import Session
from launcher.host.transfer.draft import draft_path, drafts_in, size_of

_SPARE = 100 * 10**6  # for the run's logs


def locate(session: Session, path: str) -> Optional[str]:
    folder = session.folder(path)
    return folder if os.path.isdir(folder) else None


def describe(session: Session, folder: str) -> Checkpoint:
    try:
        return read_checkpoint(folder)
    except (OSError, ValueError) as error:
        remedy = adapter_remedy(folder) or "copy it there again"
        raise Refused(Finding(f"cannot read the model in {folder}: {error}", remedy)) from None


def prepare(session: Session, place: list[str], sizes: dict[str, int]) -> list[str]:
    """Makes room for these files. Returns those still to send."""
    folder = _inside_store(session, place)
    os.makedirs(folder, exist_ok=True)
    wanted = [name for name in sizes if _size(_inside_store(session, [*place, name])) != sizes[name]]
    needed = sum(sizes[name] - size_of(draft_path(drafts_in(folder), name)) for name in wanted)
    if needed and shutil.disk_usage(folder).free < needed + _SPARE:
        _drop_unneeded(folder, set(sizes))
        free = shutil.disk_usage(folder).free
        if free < needed + _SPARE:
            message = f"its part of the model needs {size(needed + _SPARE)} more on disk, and {size(free)} is free"
            remedy = f"free some space, or lower its `layers`; models that were sent earlier are in {_store(session)}"
            raise Refused(Finding(message, remedy))
    return wanted


def _store(session: Session) -> str:
    return os.path.join(session.state, "models")


def _inside_store(session: Session, place: list[str]) -> str:
    if any(name in ("", ".", "..") or os.path.basename(name) != name for name in place):
        raise Refused(Finding(f"{place} is no place for a model's file"))
    return os.path.join(_store(session), *place)


def _drop_unneeded(folder: str, names: set[str]) -> None:
    """Deletes this model's other versions, and layers from other splits."""
    for version in os.scandir(os.path.dirname(folder)):
        if version.path != folder:
            shutil.rmtree(version.path, ignore_errors=True)
    for entry in os.scandir(folder):
        if entry.is_file() and entry.name not in names:
            os.remove(entry.path)


def _size(path: str) -> Optional[int]:
    return os.path.getsize(path) if os.path.exists(path) else None

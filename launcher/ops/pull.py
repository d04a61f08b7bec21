"""Bringing results back. Each host gets a folder of its own, so that none overwrites another's files."""

import os
import threading
from pathlib import Path
from typing import BinaryIO, NamedTuple

from launcher.config.model import Host
from launcher.contract.errors import DdpctlError, Finding, Refused, merge_errors
from launcher.contract.events import Progress
from launcher.contract.sync import plain_mode
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.agent import Agent

DEFAULT_FOLDER = "pulled"
AT_ONCE = 16  # hosts, each with a file open


class Pulled(NamedTuple):
    host: str
    folder: str
    files: int
    fetched: int  # the others were already there
    bytes: int


class _File(NamedTuple):
    name: str
    path: str
    size: int
    modified: int
    mode: int


class _Receiver:
    """A file takes its name only once it is whole."""

    def __init__(self, context: Context, host: str, files: list[tuple[_File, Path]]) -> None:
        self._context, self._task, self._files = context, f"pulling from {host}", files
        self._open: BinaryIO | None = None
        self.total = sum(file.size for file, _ in files)
        self.files = self.bytes = 0

    def take(self, index: int, block: bytes) -> None:
        file, target = self._files[index]
        if self._open is None:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._open = target.with_name(f".ddpctl-{os.urandom(4).hex()}").open("xb")
        if block:
            self._open.write(block)
            self.bytes += len(block)
            self._context.listener(Progress(self._task, self.bytes, self.total))
            return
        self._open.close()
        os.chmod(self._open.name, plain_mode(file.mode))
        os.utime(self._open.name, ns=(file.modified, file.modified))
        os.replace(self._open.name, target)
        self.files += 1
        self._open = None

    def close(self) -> None:
        self._context.listener(Progress(self._task, self.total, self.total))
        if self._open:
            os.remove(self._open.name)
            self._open.close()


def pull(context: Context, path: str, to: Path | None) -> list[Pulled]:
    target = (to or context.config.project / DEFAULT_FOLDER).resolve()
    turns = threading.Semaphore(AT_ONCE)

    def from_host(host: Host, agent: Agent) -> Pulled:
        workdir, folder = roles.workdir(context.config, host), target / host.name
        listed = agent.call("pull.find", workdir=workdir, path=path, skip=str(target) if host.local else None)
        files = [(file, _place(folder, file.name, host)) for file in map(_File._make, listed)]
        new = [(file, place) for file, place in files if not _is_current(file, place)]
        receiver = _Receiver(context, host.name, new)
        try:
            with turns:
                if new and to is None:
                    _keep_out_of_syncs(target)
                agent.call("pull.send", paths=[file.path for file, _ in new], on_item=receiver.take)
        except OSError as error:
            message = f"cannot write {error.filename or folder} on this machine: {error.strerror}"
            raise Refused(Finding(message, "choose another folder with --to", (host.name,))) from None
        finally:
            receiver.close()
        return Pulled(host.name, str(folder), len(files) - len(new) + receiver.files, receiver.files, receiver.bytes)

    results = context.fleet.attempt(from_host, roles.workers(context.config)).values()
    pulled = [result for result in results if isinstance(result, Pulled) and result.files]
    errors = [result for result in results if isinstance(result, DdpctlError)]
    if errors:
        if pulled:
            context.note(f"the files of {', '.join(each.host for each in pulled)} are in {target}")
        raise merge_errors(errors)
    if not pulled:
        raise DdpctlError(Finding(f"no host has a file at {path}", "look with `ddpctl exec -- ls`"))
    return pulled


def _place(folder: Path, name: str, host: Host) -> Path:
    place = folder / name
    if "\0" in name or place.name == ".." or not place.parent.resolve().is_relative_to(folder) or place == folder:
        message = f"{name} would land outside {folder}"
        raise Refused(Finding(message, "pull into a folder that holds no links, with --to", (host.name,)))
    return place


def _is_current(file: _File, place: Path) -> bool:
    try:
        status = place.lstat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, file.modified)


def _keep_out_of_syncs(target: Path) -> None:
    try:
        target.mkdir()
    except FileExistsError:
        return
    (target / ".gitignore").write_text("*\n")

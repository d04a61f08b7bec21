"""Copying a file or a folder to every host."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.config.model import Host
from launcher.config.settings import is_absolute
from launcher.contract import wording
from launcher.contract.blocks import FileInfo
from launcher.contract.errors import ConfigError, Finding, Refused, merge_errors
from launcher.contract.results import Pushed
from launcher.contract.sync import plain_mode
from launcher.host.agent.calls import transfer
from launcher.ops.context import Context
from launcher.ops.hosts.relay import Relay
from launcher.ops.outcomes import split
from launcher.plan import roles
from launcher.remote.agent import Agent
from launcher.remote.sync import refuse_case_twins
from launcher.remote.transfer import Source

BATCH_FILES = 2000
BATCH_BYTES = 2**30  # a batch ends with the file that takes it past this


class _Target(NamedTuple):
    folder: str
    stale: frozenset[int]


def push(context: Context, path: Path, to: str | None) -> list[Pushed]:
    config, fleet, identity = context.config, context.fleet, f"push-{os.urandom(8).hex()}"
    base, files = _list(context, path, keep_place=to is None)
    hosts = roles.workers(config)

    def prepare(host: Host, agent: Agent) -> _Target | None:
        if agent.identity.family != "linux":
            refuse_case_twins(host.name, [file.name for file in files], "rename one")
        folder = agent.call(transfer.reserve, _folder(roles.workdir(config, host), to), identity)
        return _compare(agent, folder, files) if folder else None

    with fleet.outlasting_stalls(config.job.peer_timeout):
        try:
            targets = split(fleet.each(prepare, hosts)).answers
            stale = [files[index] for index in sorted({i for target in targets.values() for i in target.stale})]
            takers = [host for host in hosts if host.name in targets and targets[host.name].stale]
            folders = {name: target.folder for name, target in targets.items()}
            relay = Relay(context, takers, folders, sum(file.size for file in stale))
            for batch in _batches(stale):
                relay.deliver([Source.of_file(f"{base}/{file.name}", file) for file in batch])
                _refuse_if_changed(base, batch)
            relay.close()
        except BaseException:
            fleet.disconnect()  # the folders are released with the agents
            raise
        fleet.attempt(
            lambda host, agent: agent.call(transfer.release), [h for h in hosts if h.name not in relay.errors]
        )
    if relay.errors:
        context.note("the same command goes on from what has arrived")
        raise merge_errors(list(relay.errors.values()))
    if relay.sent:
        context.note(f"{wording.size(relay.sent)} left this machine")
    return [
        Pushed(name, target.folder, len(files), len(target.stale), relay.received[name])
        if (target := targets.get(name))
        else Pushed(name, None, len(files), 0, 0)
        for name in (host.name for host in hosts)
    ]


def _folder(workdir: str, to: str | None) -> str:
    return workdir if to is None else to if is_absolute(to) else f"{workdir}/{to}"


def _compare(agent: Agent, folder: str, files: Sequence[FileInfo]) -> _Target:
    """Find what a host lacks, and refuse before anything is sent if its disk has no room for that."""
    stale = [
        each._replace(index_in_list=start + each.index_in_list)
        for start in range(0, len(files), BATCH_FILES)
        for each in agent.call(transfer.compare, folder, files[start : start + BATCH_FILES])
    ]
    # Old versions go at the end of each batch.
    extras = [each.extra for each in stale]
    extra = min(sum(extras), BATCH_BYTES + max(extras, default=0))
    agent.call(transfer.require_room, folder, sum(each.growth for each in stale) + extra)
    return _Target(folder, frozenset(each.index_in_list for each in stale))


def _batches(files: Sequence[FileInfo]) -> Iterator[list[FileInfo]]:
    batch, size = [], 0
    for count, file in enumerate(files, 1):
        batch.append(file)
        size += file.size
        if size >= BATCH_BYTES or len(batch) == BATCH_FILES or count == len(files):
            yield batch
            batch, size = [], 0


def _refuse_if_changed(base: Path, batch: Sequence[FileInfo]) -> None:
    for file in batch:
        if _describe(base, f"{base}/{file.name}") != file:
            raise Refused(Finding(f"{base / file.name} changed while it was being sent", "push it again"))


def _list(context: Context, path: Path, *, keep_place: bool) -> tuple[Path, list[FileInfo]]:
    """List the files, by their names from a base folder. With `keep_place`, that is the project if it holds them."""
    path, project = Path(os.path.abspath(path.expanduser())), context.config.project
    if not path.exists():
        raise ConfigError(Finding(f"there is no {path} on this machine", "give the path of a file or a folder"))
    base = project if keep_place and path.is_relative_to(project) else path.parent
    found, passed_over = [] if path.is_dir() else [str(path)], []
    for folder, folders, names in os.walk(path, onerror=_unreadable) if path.is_dir() else ():
        folders[:] = sorted(name for name in folders if name != ".ddpctl")
        passed_over += [name for name in folders if os.path.islink(os.path.join(folder, name))]
        found += [os.path.join(folder, name) for name in sorted(names)]
    files = [_describe(base, each) for each in found]
    passed_over += [os.path.basename(each) for each, file in zip(found, files, strict=True) if file is None]
    if passed_over:
        message = f"left out {wording.some(passed_over)}: neither a file nor a link to one"
        context.listener(Finding(message, "push a link to a folder by its own path", (), "warning"))
    if not any(files):
        raise ConfigError(Finding(f"{path} holds no files", "give the path of a file, or of a folder with files"))
    return base, [file for file in files if file]


def _describe(base: Path, path: str) -> FileInfo | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    name = os.path.relpath(path, base).replace(os.sep, "/")
    info = FileInfo(name, status.st_size, plain_mode(status.st_mode), status.st_mtime_ns or 1)
    return info if stat.S_ISREG(status.st_mode) else None


def _unreadable(error: OSError) -> None:
    raise Refused(Finding(f"cannot read {error.filename}: {error.strerror}", "mend that, and try again"))

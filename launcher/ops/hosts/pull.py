"""Bringing results back. Each host gets a folder of its own, so that none overwrites another's files."""

import threading
from pathlib import Path

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding, Refused, merge_errors
from launcher.contract.results import Pulled
from launcher.host.agent.calls import pull as host_pull
from launcher.host.agent.calls.pull import File
from launcher.host.transfer import draft
from launcher.ops.context import Context
from launcher.ops.hosts.receiver import Receiver
from launcher.ops.outcomes import split
from launcher.plan import roles
from launcher.remote.agent import Agent

DEFAULT_FOLDER = "pulled"
AT_ONCE = 16  # hosts, each with a file open
FILES_PER_CALL = 2000


def pull(context: Context, path: str, to: Path | None) -> list[Pulled]:
    target = (to or context.config.project / DEFAULT_FOLDER).resolve()
    turns = threading.Semaphore(AT_ONCE)
    have_files: set[str] = set()

    def from_host(host: Host, agent: Agent) -> Pulled:
        workdir, folder = roles.workdir(context.config, host), target / host.name
        listing = agent.call(host_pull.find, workdir=workdir, path=path, skip=str(target) if host.local else None)
        places = {file: _place(folder, file.name, host) for file in listing.files}
        new = {file: place for file, place in places.items() if not _is_current(file, place)}
        if listing.other_links:
            message = f"left out {wording.some(listing.other_links)}: a link that leads to a folder, or to nothing"
            context.listener(Finding(message, None, (host.name,), "warning"))
        if places:
            have_files.add(host.name)
        receiver = Receiver(context.listener, host.name, target, f"{context.job} {listing.outside or workdir}", new)
        try:
            with turns:
                if new:
                    _make(target, keep_out_of_syncs=to is None)
                    _fetch(agent, receiver, target, list(new))
        except OSError as error:
            message = f"cannot write {error.filename or folder} on this machine: {error.strerror}"
            raise Refused(Finding(message, "choose another folder with --to", (host.name,))) from None
        finally:
            receiver.close()
        if unreadable := [*listing.unreadable, *receiver.unreadable]:
            message = f"cannot read {wording.some(unreadable)}; its other files are in {folder}"
            raise Refused(Finding(message, "make that readable on the host, and pull again", (host.name,)))
        return Pulled(host.name, str(folder), len(places) - len(new) + receiver.files, receiver.files, receiver.bytes)

    with context.fleet.outlasting_stalls(context.config.job.peer_timeout):
        outcomes = split(context.fleet.attempt(from_host, roles.workers(context.config)))
    draft.tidy(draft.drafts_in(str(target)))
    pulled = [each for each in outcomes.answers.values() if each.host in have_files]
    if outcomes.errors:
        if pulled:
            context.note(f"the files of {', '.join(each.host for each in pulled)} are in {target}")
        raise merge_errors(list(outcomes.errors.values()))
    if not pulled:
        raise DdpctlError(Finding(f"no host has a file at {path}", "look with `ddpctl exec -- ls`"))
    return pulled


def _fetch(agent: Agent, receiver: Receiver, target: Path, files: list[File]) -> None:
    draft.require_room(str(target), receiver.room_needed(files))
    for start in range(0, len(files), FILES_PER_CALL):
        requests = [receiver.request(file) for file in files[start : start + FILES_PER_CALL]]
        agent.stream(host_pull.send, receiver.take, requests)


def _place(folder: Path, name: str, host: Host) -> Path:
    place = folder / name
    is_file_name = "\0" not in name and place.name != ".." and place != folder
    if not is_file_name or not place.parent.resolve().is_relative_to(folder):
        message = f"{name} would land outside {folder}"
        raise Refused(Finding(message, "pull into a folder that holds no links, with --to", (host.name,)))
    return place


def _is_current(file: File, place: Path) -> bool:
    try:
        status = place.lstat()
    except OSError:
        return False
    return (status.st_size, status.st_mtime_ns) == (file.size, file.modified)


def _make(target: Path, *, keep_out_of_syncs: bool) -> None:
    try:
        target.mkdir(parents=True)
    except FileExistsError:
        return
    if keep_out_of_syncs:
        (target / ".gitignore").write_text("*\n")

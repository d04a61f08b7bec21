"""Sending the project to hosts."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.blocks import BLOCK, FileInfo
from launcher.contract.errors import Finding, Refused, fold_findings
from launcher.contract.events import Listener, Note, Progress
from launcher.contract.sync import UNKNOWN, Answers, Difference, plain_mode
from launcher.host.agent.calls import sync as host_sync
from launcher.host.agent.calls import transfer as host_transfer
from launcher.project.files import TEMPORARY, leaves_out
from launcher.project.manifest import Manifest
from launcher.remote import transfer
from launcher.remote.agent import Agent
from launcher.remote.batches import Batches
from launcher.remote.fleet import Fleet

LARGE = 4 * BLOCK  # from this size on, only the blocks that a host lacks are worth the extra round trips
SMALL_MANIFEST = 1000  # files; sending it unasked is cheaper than a round trip
TASK = "syncing"


class _Sender:
    def __init__(self, manifest: Manifest, listener: Listener) -> None:
        self._manifest, self._listener = manifest, listener
        self._counting = threading.Lock()
        self._batches = Batches(manifest)
        self.done = self.total = 0
        self.differences: dict[str, Difference] = {}

    def sync(self, agent: Agent, workdir: str) -> None:
        manifest = self._manifest
        if agent.identity.family != "linux":
            refuse_case_twins(agent.name, manifest.files, "rename one, or add it to [sync] exclude")
        difference = self.differences[agent.name] = self._begin(agent, workdir)
        if not set(difference.wanted) <= manifest.files.keys():
            raise Refused(Finding("its agent asked for a file that is not in the project", None, (agent.name,)))
        if difference.wanted:
            self._send(agent, workdir, difference.wanted)

    def _begin(self, agent: Agent, workdir: str) -> Difference:
        manifest, difference = self._manifest, None
        if len(manifest.files) > SMALL_MANIFEST:
            difference = agent.call(host_sync.begin, workdir, manifest.digest, None)
        difference = difference or agent.call(host_sync.begin, workdir, manifest.digest, manifest.packed)
        if difference and difference.question is not None:
            with _probe_in(str(manifest.project)) as probe:
                answers = Answers(probe, leaves_out(manifest.project, manifest.settings, difference.question))
                difference = agent.call(host_sync.begin, workdir, manifest.digest, manifest.packed, answers)
        assert difference  # a host that has the manifest always answers
        return difference

    @cached_property
    def _large(self) -> dict[str, transfer.Source]:
        return {
            name: transfer.Source.of_file(
                f"{self._manifest.project}/{name}", FileInfo(name, status.st_size, plain_mode(status.st_mode))
            )
            for name, status, link in self._manifest.files.values()
            if link is None and status.st_size >= LARGE
        }

    def _send(self, agent: Agent, workdir: str, names: tuple[str, ...]) -> None:
        self._count(0, sum(self._manifest.files[name].status.st_size + 1 for name in names))
        signatures = [self._send_large(agent, workdir, self._large[name]) for name in names if name in self._large]
        is_exact = not any(signature.endswith(UNKNOWN) for signature in signatures)
        with agent.pipeline() as pipeline:
            for pieces, blob in self._batches.of([name for name in names if name not in self._large]):
                pipeline.send(host_sync.receive, pieces, blob)
                self._count(len(blob), 0)
                is_exact = is_exact and not any(piece.signature.endswith(UNKNOWN) for piece in pieces)
            pipeline.send(host_sync.finish, self._manifest.digest if is_exact else None)

    def _send_large(self, agent: Agent, workdir: str, source: transfer.Source) -> str:
        """Returns the signature of what was sent."""
        name, batch = source.info.name, [source]
        missing = transfer.begin(agent, workdir, batch)
        self._count(0, transfer.bytes_in(batch, missing) - source.info.size)
        transfer.send_blocks(agent, batch, missing, lambda size: self._count(size, 0))
        agent.call(host_transfer.finish, rename=False)
        signature = self._manifest.signatures[name]
        if self._manifest.has_changed(name):
            signature = signature[:3] + UNKNOWN
        agent.call(host_sync.adopt, name, signature)
        return signature

    def _count(self, done: int, total: int) -> None:
        with self._counting:
            self.done += done
            self.total += total
            self._listener(Progress(TASK, self.done, self.total))


def sync(
    fleet: Fleet, workdirs: Mapping[str, str], manifest: Manifest, listener: Listener, hosts: Sequence[Host]
) -> None:
    sender = _Sender(manifest, listener)
    hosts = [host for host in hosts if host.name in workdirs]
    try:
        fleet.each(lambda host, agent: sender.sync(agent, workdirs[host.name]), hosts)
    finally:
        if sender.total:
            listener(Progress(TASK, sender.total, sender.total))
        differences = {host.name: found for host in hosts if (found := sender.differences.get(host.name))}
        for finding in fold_findings(f for host, found in differences.items() for f in _warnings(host, found)):
            listener(finding)
    # Until a host hears this, it reports the same files to every later sync.
    folders = {name: [aside.folder for aside in found.set_aside] for name, found in differences.items()}
    fleet.each(
        lambda host, agent: agent.call(host_sync.told, folders[host.name]), [h for h in hosts if folders[h.name]]
    )
    changed = [difference for difference in differences.values() if difference.wanted or difference.deleted]
    if changed:
        files = wording.counted(len({name for difference in changed for name in difference.wanted}), "file")
        deleted = max(difference.deleted for difference in changed)
        removed = f", and removed {deleted} that the project no longer has" if deleted else ""
        listener(Note(f"synced {files} to {wording.counted(len(changed), 'host')}{removed}"))


def _warnings(host: str, difference: Difference) -> Iterator[Finding]:
    if difference.kept:
        message = f"the sync kept the host's own changes to {wording.some(difference.kept)}"
        remedy = "`ddpctl pull` fetches the host's version; to get the project's, rename the file on the host"
        yield Finding(message, remedy, (host,), "warning")
    for folder, names in difference.set_aside:
        if names:
            message = f"the sync replaced the host's own {wording.some(names)}"
            yield Finding(message, f"what was there is now in {folder}", (host,), "warning")


@contextlib.contextmanager
def _probe_in(project: str) -> Iterator[str]:
    name = f"{TEMPORARY}probe-{os.urandom(8).hex()}"
    with contextlib.suppress(OSError):  # the project may be read-only
        open(f"{project}/{name}", "x").close()
    try:
        yield name
    finally:
        with contextlib.suppress(OSError):
            os.remove(f"{project}/{name}")


def refuse_case_twins(host: str, names: Iterable[str], remedy: str) -> None:
    seen: dict[str, str] = {}
    for name in names:
        twin = seen.setdefault(name.casefold(), name)
        if twin != name:
            message = f"{twin} and {name} differ only in letter case, which this system ignores"
            raise Refused(Finding(message, remedy, (host,)))

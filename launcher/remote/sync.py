"""Sending the project to hosts."""

import threading
from collections.abc import Iterator, Mapping

from launcher.contract import wording
from launcher.contract.errors import Finding, Refused, fold_findings
from launcher.contract.events import Listener, Note, Progress
from launcher.contract.records import from_data
from launcher.contract.sync import UNKNOWN, Difference
from launcher.project.manifest import Manifest
from launcher.remote.agent import Agent
from launcher.remote.batches import Batches
from launcher.remote.fleet import Fleet

SMALL_MANIFEST = 1000  # files; sending it unasked is cheaper than a round trip
TASK = "syncing"


class _Sender:
    def __init__(self, manifest: Manifest, listener: Listener) -> None:
        self._manifest, self._listener = manifest, listener
        self._counting = threading.Lock()
        self._batches = Batches(manifest)
        self.done = self.total = 0

    def sync(self, agent: Agent, workdir: str) -> Difference:
        manifest = self._manifest
        if agent.identity.family != "linux":
            _refuse_case_twins(agent.name, manifest)
        answer = None
        if len(manifest.files) > SMALL_MANIFEST:
            answer = agent.call("sync.begin", workdir=workdir, digest=manifest.digest)
        answer = answer or agent.call("sync.begin", workdir=workdir, digest=manifest.digest, blob=manifest.packed)
        difference = from_data(Difference, answer)
        if not set(difference.wanted) <= manifest.files.keys():
            raise Refused(Finding("its agent asked for a file that is not in the project", None, (agent.name,)))
        if difference.wanted:
            self._send(agent, difference.wanted)
        return difference

    def _send(self, agent: Agent, names: tuple[str, ...]) -> None:
        self._count(0, sum(self._manifest.files[name].status.st_size + 1 for name in names))
        digest: str | None = self._manifest.digest
        with agent.pipeline() as post:
            for pieces, blob in self._batches.of(names):
                post("sync.receive", pieces=pieces, blob=blob)
                self._count(len(blob), 0)
                if any(piece[1].endswith(UNKNOWN) for piece in pieces):
                    digest = None
            post("sync.finish", digest=digest)

    def _count(self, done: int, total: int) -> None:
        with self._counting:
            self.done += done
            self.total += total
            self._listener(Progress(TASK, self.done, self.total))


def sync(fleet: Fleet, workdirs: Mapping[str, str], manifest: Manifest, listener: Listener) -> None:
    sender = _Sender(manifest, listener)
    hosts = [host for host in fleet.hosts if host.name in workdirs]
    try:
        differences = fleet.each(lambda host, agent: sender.sync(agent, workdirs[host.name]), hosts)
    finally:
        if sender.total:
            listener(Progress(TASK, sender.total, sender.total))
    for finding in fold_findings(f for host, difference in differences.items() for f in _warnings(host, difference)):
        listener(finding)
    changed = [difference for difference in differences.values() if difference.wanted or difference.deleted]
    if changed:
        files = wording.counted(len({name for difference in changed for name in difference.wanted}), "file")
        deleted = max(difference.deleted for difference in changed)
        removed = f", and removed {deleted} that the project no longer has" if deleted else ""
        listener(Note(f"synced {files} to {wording.counted(len(changed), 'host')}{removed}"))


def _warnings(host: str, difference: Difference) -> Iterator[Finding]:
    if difference.kept:
        message = f"the sync kept the host's own changes to {wording.some(difference.kept)}"
        yield Finding(message, "to get the project's version, delete the file on the host", (host,), "warning")
    if difference.set_aside:
        message = f"the sync replaced the host's own {wording.some(difference.set_aside)}"
        yield Finding(message, f"what was there is now in {difference.aside_folder}", (host,), "warning")


def _refuse_case_twins(host: str, manifest: Manifest) -> None:
    seen: dict[str, str] = {}
    for name in manifest.files:
        twin = seen.setdefault(name.casefold(), name)
        if twin != name:
            message = f"{twin} and {name} differ only in letter case, which this system ignores"
            raise Refused(Finding(message, "rename one, or add it to [sync] exclude", (host,)))

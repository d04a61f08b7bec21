"""Watching a job that this controller has just launched."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable

from launcher.contract import pods as notes
from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Listener
from launcher.kube.follow import follow
from launcher.kube.kubectl import Kubectl
from launcher.kube.logs import Line, Streams, gathered
from launcher.kube.snapshot import Snapshot
from launcher.kube.troubles import Trouble, why_pending

SETTLE_TIME = 10.0


class CannotStart(Refused):
    """The job would stay Pending, so the caller must remove it."""


class Watch:
    def __init__(self, kubectl: Kubectl, listener: Listener) -> None:
        self._kubectl, self._listener = kubectl, listener
        self._streams = Streams(kubectl)
        self._started: dict[str, float] = {}
        self._told: set[Trouble] = set()
        self._began = time.monotonic()

    def run(self, snapshot: Snapshot, enough: Callable[[Snapshot], bool]) -> Snapshot | None:
        """Show lines from where the last call ended, until `enough` or the job's end. None if it was deleted."""
        with contextlib.closing(follow(self._kubectl, snapshot, self._streams)) as updates:
            for update in updates:
                if isinstance(update, Finding):
                    self._listener(update)
                elif isinstance(update, Snapshot):
                    snapshot = update
                    if not (snapshot.end or snapshot.stopping or snapshot.failure):
                        self._check_pending(snapshot)
                    if not snapshot.end and enough(snapshot):
                        return snapshot
                else:
                    self._take(update)
        return snapshot if snapshot.end else None

    def settled(self, snapshot: Snapshot) -> bool:
        """Whether every pod's ranks have been running for a while."""
        running = sum(pod.phase == "Running" for pod in snapshot.latest.values())
        everywhere = running == len(self._started) == snapshot.settings.nodes
        return (
            everywhere
            and not (snapshot.stopping or snapshot.failure)
            and time.monotonic() > max(self._started.values()) + SETTLE_TIME
        )

    def _take(self, lines: list[Line]) -> None:
        for note in (line for line in lines if line.source == "ddpctl"):
            if note.text.startswith(notes.STARTED):
                self._started[note.host] = time.monotonic()
            elif note.text.startswith((notes.WAITING, notes.ENDING)):
                self._started.pop(note.host, None)
        for group in gathered(lines):
            self._listener(group)

    def _check_pending(self, snapshot: Snapshot) -> None:
        hosts: dict[Trouble, list[str]] = defaultdict(list)
        for index in range(snapshot.settings.nodes):
            if trouble := why_pending(snapshot, index):
                hosts[trouble].append(snapshot.settings.host(index))
        findings = {trouble: Finding(str(trouble), trouble.remedy, tuple(names)) for trouble, names in hosts.items()}
        if hopeless := [finding for trouble, finding in findings.items() if trouble.hopeless]:
            raise CannotStart(*hopeless)
        # Once any pod runs, the pods keep the deadline themselves.
        limit = snapshot.settings.start_timeout
        if findings and time.monotonic() > self._began + limit and not any(pod.has_log for pod in snapshot.pods):
            late = Finding(f"no pod has started in {wording.duration(limit)}", "to wait longer, raise `start_timeout`")
            raise CannotStart(*findings.values(), late)
        for trouble in findings.keys() - self._told:
            self._told.add(trouble)
            self._listener(findings[trouble]._replace(severity="warning"))

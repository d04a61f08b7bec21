"""Ending a run's processes, and no others."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import Callable

from launcher.contract.facts import Process
from launcher.host.runs.journal import read_history
from launcher.host.runs.rundir import JobDir, RunDir
from launcher.host.system.base import System

KILL_WAIT = 10.0
STALE_GRACE = 2.0


def end_all(system: System, find: Callable[[], Iterable[Process]], grace: float) -> tuple[int, list[int]]:
    """Send SIGTERM, and SIGKILL after `grace`. Returns how many processes there were, and the pids of any left."""
    seen: set[Process] = set()
    deadline = time.monotonic() + grace
    # What a rank starts while it cleans up gets no signal until the ranks themselves have gone.
    while (batch := set(find())) and time.monotonic() < deadline + KILL_WAIT:
        seen |= batch
        in_grace = time.monotonic() < deadline
        for process in sorted(batch):
            with contextlib.suppress(PermissionError):
                (system.terminate if in_grace else system.kill)(process)
        _wait(system, batch, deadline if in_grace else time.monotonic() + 1)
        if not in_grace or time.monotonic() >= deadline:
            # A child whose parent has died may no longer be found, but it is still known.
            for process in batch:
                with contextlib.suppress(PermissionError):
                    system.kill(process)
    return len(seen), sorted(process.pid for process in batch)


def _wait(system: System, processes: set[Process], deadline: float) -> None:
    pause = 0.002
    while time.monotonic() < deadline:
        processes = {process for process in processes if system.alive(process)}
        if not processes:
            return
        time.sleep(pause)
        pause = min(pause * 2, 0.05)


def run_of(system: System, tag: str) -> RunDir:
    return RunDir(system, tag.rpartition("|")[0])


def end_leftovers(job: JobDir, grace: float = STALE_GRACE) -> tuple[int, list[int]]:
    """End what this job's dead supervisors left."""
    system = job.system
    latest = job.find(None)
    roots = []
    if latest and not latest.alive():
        lives = read_history(latest).lives.values()
        roots = [life.spawned.process for life in lives if life.spawned and not life.exited]

    def find() -> list[Process]:
        found = system.tagged(job.tag, roots)
        living = {tag for tag in set(found.values()) if tag and run_of(system, tag).alive()}
        return [process for process, tag in found.items() if tag not in living]

    return end_all(system, find, grace)

"""Where a host keeps its runs. docs/architecture.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Collection, Iterator

from launcher.contract.errors import Finding, Refused
from launcher.contract.plan import FORMAT, Plan, run_number
from launcher.contract.records import from_data, to_data
from launcher.host.system.base import System

BINARY = getattr(os, "O_BINARY", 0)
REPLACE_TRIES = 50
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_")


def take_lock(system: System, path: str, wait: float) -> int | None:
    """Lock a file. Returns a descriptor that holds the lock until it is closed, or None if another keeps it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + wait
    while not system.lock(descriptor):
        if time.monotonic() >= deadline:
            os.close(descriptor)
            return None
        time.sleep(0.01)
    return descriptor


def is_locked(system: System, path: str) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        # Shared, so that two processes that only check do not mistake each other for the holder.
        return not system.lock(descriptor, shared=True)
    finally:
        os.close(descriptor)


def write_whole(path: str, text: str) -> None:
    draft = f"{path}.{os.getpid()}.part"
    with open(draft, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    for _ in range(REPLACE_TRIES if os.name == "nt" else 0):
        with contextlib.suppress(PermissionError):  # Windows cannot replace a file while anyone reads it
            return os.replace(draft, path)
        time.sleep(0.02)
    os.replace(draft, path)


def in_use_lock(workdir: str) -> str:
    """The path of the lock that supervisors share, which keeps a sync from changing code under them."""
    return os.path.join(workdir, ".ddpctl", "in-use.lock")


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


class RunDir:
    def __init__(self, system: System, path: str) -> None:
        self.system = system
        self.path = path
        self.name = os.path.basename(path)
        self.journal = self.file("events.jsonl")
        folder, parent = os.path.split(os.path.dirname(path))
        self.is_trial = parent == "trials"
        self.logs = os.path.join(folder if self.is_trial else path, "logs")  # a trial's are among its sweep's
        self.stacks = self.file("stacks")
        self.lock = self.file("supervisor.lock")
        self.tag = f"{path}|"  # a process's tag is this, then its source
        # The run goes on while this file is there. So a stop needs no disk space, and deleting a run stops it.
        self._wanted = self.file("wanted")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def create(self, plan: Plan) -> None:
        for folder in (self.logs, self.stacks):
            os.makedirs(folder, exist_ok=True)
        write_whole(self._wanted, "")
        self.write_plan(plan)

    def write_plan(self, plan: Plan) -> None:
        for name, text in (plan.host.files or {}).items():
            write_whole(self.file(name), text)
        write_whole(self.file("plan.json"), json.dumps(to_data(plan)))

    def plan(self) -> Plan:
        with open(self.file("plan.json"), encoding="utf-8") as file:
            data = json.load(file)
        if data["format"] > FORMAT:
            raise Refused(Finding(f"run {self.name} was started by a newer ddpctl", "upgrade ddpctl"))
        return from_data(Plan, data)

    def trial(self, number: int) -> RunDir:
        return RunDir(self.system, os.path.join(self.path, "trials", str(number)))

    def trials(self) -> list[RunDir]:
        """The trials of a sweep that were placed on this host."""
        trials = map(self.trial, sorted(int(name) for name in names_in(self.file("trials")) if name.isdigit()))
        return [trial for trial in trials if os.path.exists(trial.file("plan.json"))]

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.path, ignore_errors=True)

    def alive(self) -> bool:
        return is_locked(self.system, self.lock)

    def request_stop(self) -> None:
        for run in (self, *self.trials()):
            with contextlib.suppress(FileNotFoundError):
                os.remove(run._wanted)

    def stop_requested(self) -> bool:
        try:
            os.stat(self._wanted)
        except OSError as error:  # any other error may be a file server's, and must not stop the run
            return isinstance(error, FileNotFoundError)
        return False


class JobDir:
    """One job on one host. The host's name is in the path, because hosts may share a home."""

    def __init__(self, system: System, path: str) -> None:
        self.system = system
        self.path = path
        self.claim = os.path.join(path, "claim.lock")
        self.launching = os.path.join(path, "launching")  # made with the claim; deleting it calls the launch off
        self.tag = os.path.join(path, "runs", "")

    @classmethod
    def of(cls, system: System, state: str, job: str, host: str) -> JobDir:
        return cls(system, os.path.join(state, "jobs", _as_file_name(job), _as_file_name(host)))

    @classmethod
    def all(cls, system: System, state: str) -> Iterator[JobDir]:
        jobs = os.path.join(state, "jobs")
        for job in names_in(jobs):
            for host in names_in(os.path.join(jobs, job)):
                yield cls(system, os.path.join(jobs, job, host))

    def namesakes(self, listed: Collection[str] = ()) -> list[JobDir]:
        """The folders of this job that this machine has under host names other than this one and those `listed`."""
        parent, own = os.path.split(self.path)
        taken = {own, *map(_as_file_name, listed)}
        others = [JobDir(self.system, os.path.join(parent, name)) for name in names_in(parent) if name not in taken]
        machine = self.system.machine_id() if others else ""
        return [other for other in others if (run := other.find(None)) and run.plan().host.machine == machine]

    def run(self, name: str) -> RunDir:
        return RunDir(self.system, os.path.join(self.path, "runs", os.path.basename(name)))

    def runs(self) -> list[RunDir]:
        """The job's runs, oldest first."""
        names = [name for name in names_in(os.path.join(self.path, "runs")) if name.partition("-")[0].isdigit()]
        runs = [self.run(name) for name in sorted(names, key=lambda name: (run_number(name), name))]
        return [run for run in runs if os.path.exists(run.file("plan.json"))]

    def find(self, wanted: str | None) -> RunDir | None:
        """The run with this name or number, or else the latest."""
        for run in reversed(self.runs()):
            if wanted in (None, run.name) or (wanted and wanted.isdigit() and int(wanted) == run_number(run.name)):
                return run
        return None

    def live(self) -> list[RunDir]:
        return [run for run in self.runs() if self.active(run)]

    def active(self, run: RunDir) -> bool:
        """Whether the run's supervisor is alive, or is about to start."""
        if not os.path.exists(run.journal) and is_locked(self.system, self.claim):
            latest = self.find(None)
            return bool(latest and latest.name == run.name)
        return run.alive()

    def prune(self, keep: int) -> None:
        for run in self.runs()[:-keep]:
            if not run.alive():
                run.remove()


def _as_file_name(name: str) -> str:
    return "".join(
        letter if letter in _PLAIN or (letter == "." and 0 < index < len(name) - 1) else f"%{ord(letter):02x}"
        for index, letter in enumerate(name)
    )

"""A run as a controller sees it."""

from __future__ import annotations

import os
import time

from launcher.contract.bridge import NOTES_FILE
from launcher.contract.history import Condition, TrialView, View, Vitals
from launcher.contract.queue import trial_source
from launcher.host.runs.journal import read_history
from launcher.host.runs.lines import REDRAWN
from launcher.host.runs.logfiles import last_record, segments_in
from launcher.host.runs.rundir import JobDir, RunDir


def view_of(job: JobDir, run: RunDir) -> View:
    alive = job.active(run)  # first: if it is not, the journal is complete
    plan, history = run.plan(), read_history(run)
    alive = alive and not history.ended
    if alive and plan.run.bridge:
        history = history._replace(condition=_with_bridge_notes(history.condition, run))
    trials = _trials(run, alive) if plan.run.queue else ()
    alive = alive or any(trial.alive for trial in trials)  # trials outlive a sweep's supervisor that is killed
    now = time.time() + history.clock_offset
    return View(plan.run, history, alive, now, plan.host.workdir, host=plan.host.name, trials=trials)


def _trials(sweep: RunDir, sweep_is_alive: bool) -> tuple[TrialView, ...]:
    last_lines, found = _last_lines(sweep), []
    for run in sweep.trials():
        is_about_to_begin = sweep_is_alive and not os.path.exists(run.journal)
        alive, history = is_about_to_begin or run.alive(), read_history(run)
        line = last_lines.get(trial_source(int(run.name), "0"), Vitals()).last_line
        found.append(TrialView(run.plan().run, history, alive and not history.ended, line))
    return tuple(found)


def _with_bridge_notes(condition: Condition, run: RunDir) -> Condition:
    try:
        with open(run.file(NOTES_FILE), encoding="utf-8") as file:
            return condition._replace(notes=(*condition.notes, *file.read().splitlines()))
    except OSError:  # rank 0 has had nothing to say, or is on another host
        return condition


class VitalsMeter:
    """Measures the ranks' use of the machine. It keeps its last CPU times, so only the first reading has to wait."""

    def __init__(self) -> None:
        self._cpu: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, run: RunDir, view: View) -> dict[str, Vitals]:
        trees = self._trees(run, view)
        pids = [pid for tree in trees.values() for pid in tree]
        if time.monotonic() - self._read_at > 10:
            self._sample(run, pids)
        before, since = self._cpu, self._read_at
        vitals = _last_lines(run)
        on_gpus = _gpu_use(trees) if trees else {}
        if trees:
            time.sleep(max(0.0, since + run.system.cpu_sample - time.monotonic()))
            memory = self._sample(run, pids)
        for source, tree in trees.items():
            busy = sum(self._cpu[pid] - before[pid] for pid in tree if pid in before and pid in self._cpu)
            gpu_percent, gpu_memory = on_gpus.get(source, (None, None))
            vitals[source] = vitals.get(source, Vitals())._replace(
                cpu_percent=round(100 * max(busy, 0.0) / (self._read_at - since), 1),
                memory_bytes=sum(memory.get(pid, 0) for pid in tree),
                gpu_percent=gpu_percent,
                gpu_memory_bytes=gpu_memory,
            )
        return vitals

    def _trees(self, run: RunDir, view: View) -> dict[str, set[int]]:
        lives = view.history.lives.items()
        trees = {source: {life.spawned.process.pid} for source, life in lives if life.spawned and not life.exited}
        if not view.alive or not trees:
            return {}
        for process, tag in run.system.tagged(run.tag).items():
            trees.get(tag.rpartition("|")[2], set()).add(process.pid)
        return trees

    def _sample(self, run: RunDir, pids: list[int]) -> dict[int, int]:
        usages = {pid: usage for pid in pids if (usage := run.system.usage(pid))}
        self._cpu = {pid: usage.cpu_seconds for pid, usage in usages.items()}
        self._read_at = time.monotonic()
        return {pid: usage.memory_bytes for pid, usage in usages.items()}


def _last_lines(run: RunDir) -> dict[str, Vitals]:
    vitals = {}
    for source, segments in segments_in(run.logs).items():
        record = last_record(run.logs, source, segments)
        if record and record.body:
            line = (
                record.body.removesuffix(REDRAWN)
                .rstrip()
                .rpartition(b"\n")[2][:500]
                .decode("utf-8", "backslashreplace")
            )
            vitals[source] = Vitals(last_line=line, last_line_time=record.time)
    return vitals


def _gpu_use(trees: dict[str, set[int]]) -> dict[str, tuple[float | None, int]]:
    from launcher.host.system.gpus import gpu_users, gpus

    users = gpu_users()
    busy = {gpu.number: gpu.busy_percent for gpu in gpus()} if users else {}
    found = {}
    for source, tree in trees.items():
        own = [user for user in users if user.pid in tree]
        if own:
            loads = [load for user in own if (load := busy.get(user.gpu)) is not None]
            found[source] = (max(loads, default=None), sum(user.memory_bytes or 0 for user in own))
    return found

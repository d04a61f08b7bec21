"""A run as a controller sees it."""

from __future__ import annotations

import time

from launcher.contract.history import View, Vitals
from launcher.host.journal import read_history
from launcher.host.logfiles import last_record, segments_in
from launcher.host.rundir import JobDir, RunDir


def view_of(job: JobDir, run: RunDir) -> View:
    alive = job.active(run)  # first: if it is not, the journal is complete
    plan, history = run.plan(), read_history(run)
    alive = alive and not history.ended
    return View(plan.run, history, alive, time.time() + history.clock_offset, plan.host.workdir)


class VitalsMeter:
    """Remembers its last reading, so that only the first has to wait to see the CPU move."""

    def __init__(self) -> None:
        self._cpu: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, run: RunDir, view: View) -> dict[str, Vitals]:
        families = self._families(run, view)
        pids = [pid for family in families.values() for pid in family]
        if time.monotonic() - self._read_at > 10:
            self._sample(run, pids)
        before, since = self._cpu, self._read_at
        vitals = _last_lines(run)
        on_gpus = _gpu_use(families) if families else {}
        if families:
            time.sleep(max(0.0, since + run.system.cpu_sample - time.monotonic()))
            memory = self._sample(run, pids)
        for source, family in families.items():
            busy = sum(self._cpu[pid] - before[pid] for pid in family if pid in before and pid in self._cpu)
            gpu_percent, gpu_memory = on_gpus.get(source, (None, None))
            vitals[source] = vitals.get(source, Vitals())._replace(
                cpu_percent=round(100 * max(busy, 0.0) / (self._read_at - since), 1),
                memory_bytes=sum(memory.get(pid, 0) for pid in family),
                gpu_percent=gpu_percent,
                gpu_memory_bytes=gpu_memory,
            )
        return vitals

    def _families(self, run: RunDir, view: View) -> dict[str, set[int]]:
        lives = view.history.lives.items()
        families = {source: {life.spawned.process.pid} for source, life in lives if life.spawned and not life.exited}
        if not view.alive or not families:
            return {}
        for process, tag in run.system.tagged(run.tag).items():
            families.get(tag.rpartition("|")[2], set()).add(process.pid)
        return families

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
            line = record.body.rstrip().rpartition(b"\n")[2][:500].decode("utf-8", "backslashreplace")
            vitals[source] = Vitals(last_line=line, last_line_time=record.time)
    return vitals


def _gpu_use(families: dict[str, set[int]]) -> dict[str, tuple[float | None, int]]:
    from launcher.host.gpus import gpu_users, gpus

    users = gpu_users()
    busy = {gpu.number: gpu.busy_percent for gpu in gpus()} if users else {}
    found = {}
    for source, family in families.items():
        own = [user for user in users if user.pid in family]
        if own:
            loads = [load for user in own if (load := busy.get(user.gpu)) is not None]
            found[source] = (max(loads, default=None), sum(user.memory_bytes or 0 for user in own))
    return found

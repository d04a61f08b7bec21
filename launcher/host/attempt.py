"""One attempt at a job on one host: its processes, from the first spawn until none is left."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from typing import Callable

from launcher.contract.facts import Process
from launcher.contract.history import Attempted, Exited, Failure, Halting, Reached
from launcher.contract.plan import Plan, ProcessPlan
from launcher.contract.status import Master
from launcher.contract.victims import is_victim
from launcher.host import stacks
from launcher.host.child import Child
from launcher.host.environment import compose
from launcher.host.recorder import Recorder
from launcher.host.sockets import connect
from launcher.host.sweep import end_all
from launcher.host.system.base import TAG

READY_WAIT = 60.0
RARE_LOOK = 10.0
LAST_LOOK = 2.0  # at most; a rank that can answer does so at once


class Attempt:
    def __init__(
        self, plan: Plan, number: int, recorder: Recorder, env: Mapping[str, str], wake: Callable[[], None]
    ) -> None:
        self.number = number
        self.survivors: list[int] = []
        self.generation = 0
        self.master_port = plan.run.master.port
        self._plan, self._recorder, self._env, self._wake = plan, recorder, env, wake
        self._run, self._system = recorder.run, recorder.run.system
        self._children: list[tuple[str, Child]] = []
        self._lock = threading.Lock()  # no spawn may slip past a halt, or past the reaper
        self._halting = self._gone = self._spawned = False
        self._began = self._next_look = time.monotonic()
        recorder.journal.write(Attempted(recorder.clock.now(), number, recorder.clock.now() - time.time()))
        threading.Thread(target=self._spawn_all, daemon=True).start()

    @property
    def phase(self) -> str:
        if self._halting:
            return "gone" if self._gone else "halting"
        if not self._spawned:
            return "spawning"
        work = [child.exited for role, child in self._children if role in ("rank", "torchrun")]
        return "done" if all(exited and exited.code == 0 for exited in work) and not self.failure() else "running"

    def ranks(self) -> list[Child]:
        """The live ones."""
        return [child for role, child in self._children if role in ("rank", "worker") and child.running]

    def reached(self) -> tuple[int, ...]:
        return tuple(int(child.source) for _, child in self._children if child.reached)

    def failure(self) -> Failure | None:
        """The one to blame so far."""
        elastic = self._plan.run.policy.min_hosts is not None
        failures = [
            self._as_failure(role, child.exited)
            for role, child in self._children
            if child.exited and not child.exited.ended_by_us and not (elastic and role == "worker")
            if child.exited.code != 0 or role == "service"
        ]
        return min(failures, key=lambda failure: (failure.victim, failure.time), default=None)

    def spawn(self, process: ProcessPlan, overlay: Mapping[str, str] | None = None) -> Child | None:
        """None once the attempt is being halted."""
        host = self._plan.host
        counted = {name: f"{start}{self.number}" for name, start in (process.per_attempt or {}).items()}
        env = {**process.env, **counted, **(overlay or {}), **self._env}
        source = env["RANK"] if process.role == "worker" else process.source
        env = compose({**env, TAG: self._run.tag + source}, host.path_first, host.defaults, host.unset)
        if source.isdigit():
            stacks.forget(self._run, source)
            env["DDPCTL_STACK_FILE"] = stacks.prefix(self._run, source)
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [stacks.HOOK_FOLDER, env.get("PYTHONPATH")]))
        with self._lock:
            if self._halting:
                return None
            child = Child(self._recorder, source, self._wake)
            child.start(process.argv, host.workdir, env, self.generation)
            self._children = [*self._children, (process.role, child)]
        self._wake()
        return child

    def look_around(self) -> None:
        """Periodic chores."""
        with self._lock:
            waited_for = [child.process.pid for _, child in self._children if child.process and not child.exited]
            self._system.reap_orphans(waited_for)
        waiting = [child for child in self.ranks() if not child.reached]
        now = time.monotonic()
        age = now - self._began
        if waiting and not self._halting and now >= self._next_look and age > 0.2:
            # A look reads the whole process table. Some jobs never connect, and `start` waits only so long for it.
            self._next_look = now + (age / 10 if age < RARE_LOOK else RARE_LOOK)
            self._note_who_reached(waiting)

    def halt(self, reason: str) -> None:
        with self._lock:
            if self._halting:
                return
            self._halting = True
        self._recorder.journal.write(Halting(self._recorder.clock.now(), reason))
        threading.Thread(target=self._end_everything, args=(reason in ("failed", "restart"),), daemon=True).start()

    def end_one(self, child: Child) -> None:
        """End one rank and its descendants, unless a halt is already doing so."""
        if not self._halting:
            self._condemn([child], look_first=True)
            tag = self._run.tag + child.source

            def find() -> list[Process]:
                found = self._system.tagged(tag)
                return [process for process in found if found[process] == tag or process == child.process]

            end_all(self._system, find, self._plan.run.policy.stop_grace)

    def _spawn_all(self) -> None:
        for process in self._plan.host.processes:
            child = None if process.role == "worker" else self.spawn(process)
            if child and process.ready:
                self._await_port(child, process.ready)
        self._spawned = True
        self._wake()

    def _await_port(self, child: Child, where: Master) -> None:
        deadline = time.monotonic() + READY_WAIT
        while child.running and not self._halting and time.monotonic() < deadline:
            try:
                connect(*where, 1).close()
                return
            except OSError:
                time.sleep(0.05)

    def _note_who_reached(self, waiting: list[Child]) -> None:
        tags = {process.pid: tag for process, tag in self._system.tagged(self._run.tag).items()}
        tags.update({child.process.pid: self._run.tag + child.source for child in waiting if child.process})
        connected = {tags[pid] for pid in self._system.connected_to(self.master_port, list(tags))}
        for child in waiting:
            if self._run.tag + child.source in connected:
                child.reached = True
                self._recorder.journal.write(Reached(self._recorder.clock.now(), child.source))

    def _end_everything(self, look_first: bool) -> None:
        try:
            children = [child for _, child in self._children]
            self._condemn(children, look_first)
            roots = [child.process for child in children if child.process]
            grace = self._plan.run.policy.stop_grace
            _, self.survivors = end_all(self._system, lambda: self._system.tagged(self._run.tag, roots), grace)
            for child in children:
                child.finished.wait(2)
                child.drain(2)
            self._recorder.account()
        finally:
            self._gone = True
            self._wake()

    def _condemn(self, children: list[Child], look_first: bool) -> None:
        # The culprit may still be unwinding, and would take its exception to the grave.
        ranks = [child.source for child in children if look_first and child.running and child.source.isdigit()]
        found = stacks.take_stacks(self._run, ranks, LAST_LOOK)
        for child in children:
            unwinding = stacks.unwinding(self._run, child.source) if child.source in found else None
            child.condemn(unwinding, found.get(child.source))

    def _as_failure(self, role: str, exited: Exited) -> Failure:
        # torchrun only ever passes on the failure of another.
        victim = role == "torchrun" or is_victim(exited.stderr)
        return Failure(self._plan.host.name, exited.source, exited.began, exited.code, victim)

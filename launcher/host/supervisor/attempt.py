"""One attempt at a job on one host: its processes, from the first spawn until none is left."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Callable

from launcher.contract.errors import DdpctlError
from launcher.contract.facts import Process
from launcher.contract.history import Attempted, Exited, Failure, Halting, HaltReason, Reached
from launcher.contract.orders import Phase
from launcher.contract.plan import Plan, ProcessPlan, Role
from launcher.contract.sources import is_rank
from launcher.contract.status import Endpoint
from launcher.contract.victims import is_victim
from launcher.host.net.sockets import connect
from launcher.host.runs import breakpoints, stacks
from launcher.host.runs.cleanup import end_all
from launcher.host.supervisor.child import Child
from launcher.host.supervisor.groups import GroupWatch
from launcher.host.supervisor.recorder import Recorder
from launcher.host.system.base import TAG
from launcher.host.system.environment import compose

READY_WAIT = 60.0
SLOWEST_POLL = 10.0
_ERROR_LINE = r"\b\w*(?:Error|Exception)\b: .*"
STACK_WAIT = 2.0  # at most; a rank that can answer does so at once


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
        self.groups = GroupWatch(self._run, plan.host, bridged=plan.run.bridge is not None)
        self._base: Mapping[str, str] = os.environ
        self._path_first = plan.host.path_first
        self._children: list[tuple[Role, Child]] = []
        self._lock = threading.Lock()  # keeps a spawn from overlapping a halt, or the collection of orphans
        self._halting = self._gone = self._spawned = False
        self._began = self._next_poll = time.monotonic()
        recorder.record(Attempted(recorder.clock.now(), number, recorder.clock.now() - time.time()))
        threading.Thread(target=self._spawn_all, daemon=True).start()

    @property
    def phase(self) -> Phase:
        if self._halting:
            return "gone" if self._gone else "halting"
        if not self._spawned:
            return "spawning"
        work = [child.exited for role, child in self._children if role in ("rank", "torchrun")]
        return "done" if all(exited and exited.code == 0 for exited in work) and not self.failure() else "running"

    def ranks(self) -> list[Child]:
        """The ranks that are running."""
        return [child for role, child in self._children if role in ("rank", "worker") and child.running]

    def reached(self) -> tuple[int, ...]:
        return tuple(int(child.source) for _, child in self._children if child.reached)

    def left(self) -> tuple[int, ...]:
        ends = (child.exited for _, child in self._children if child.exited and is_rank(child.source))
        return tuple(int(end.source) for end in ends if end.code == 0 and not end.ended_by_us)

    def failure(self) -> Failure | None:
        """The failure that is most likely the cause, so far."""
        elastic = self._plan.run.policy.min_hosts is not None
        failures = [
            self._as_failure(role, child.exited)
            for role, child in self._children
            if child.exited and not child.exited.ended_by_us and not (elastic and role == "worker")
            if child.exited.code != 0 or role == "service"
        ]
        return min(failures, key=lambda failure: (failure.victim, failure.time), default=None)

    def spawn(self, process: ProcessPlan, overlay: Mapping[str, str] | None = None) -> Child | None:
        """Start one process. Returns None once the attempt is being halted."""
        host = self._plan.host
        counted = {name: f"{start}{self.number}" for name, start in (process.per_attempt or {}).items()}
        env = {**process.env, **counted, **(overlay or {}), **self._env}
        source = env["RANK"] if process.role == "worker" else process.source
        env = compose({**env, TAG: self._run.tag + source}, self._path_first, host.defaults, host.unset, self._base)
        if is_rank(source):
            stacks.clear(self._run, source)
            env["DDPCTL_STACK_FILE"] = env["DDPCTL_GROUP_FILE"] = stacks.prefix(self._run, source)
            breakpoints.clear(self._run, source)
            env["DDPCTL_DEBUG_FILE"] = stacks.prefix(self._run, source)
            env["DDPCTL_WORKDIR"] = host.workdir
            self.groups.expect(source, env)
            env["DDPCTL_HOOKS"] = ",".join(filter(None, [process.env.get("DDPCTL_HOOKS"), *stacks.EXTENSIONS]))
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [stacks.HOOK_FOLDER, env.get("PYTHONPATH")]))
        resumes = self.number > 0 and is_rank(source)
        argv = (*process.argv, *(self._plan.run.policy.restart_args if resumes else ()))
        with self._lock:
            if self._halting:
                return None
            child = Child(self._recorder, source, self._wake)
            child.start(argv, host.workdir, env, self.generation)
            self._children = [*self._children, (process.role, child)]
        self._wake()
        return child

    def poll(self) -> None:
        """Collect orphans that have ended, and note which ranks have reached rank 0."""
        with self._lock:
            waited_for = [child.process.pid for _, child in self._children if child.process and not child.exited]
            self._system.reap_orphans(waited_for)
        in_debugger = breakpoints.waiting(self._run)
        for child in self.ranks():
            if child.source in in_debugger:  # so the job does not count as hung
                child.last_output = time.monotonic()
        waiting = [child for child in self.ranks() if not child.reached]
        now = time.monotonic()
        age = now - self._began
        if waiting and not self._halting and now >= self._next_poll and age > 0.2:
            # This reads the whole process table. Some jobs never connect, and `start` waits only so long for it.
            self._next_poll = now + (age / 10 if age < SLOWEST_POLL else SLOWEST_POLL)
            self._note_who_reached(waiting)

    def halt(self, reason: HaltReason) -> None:
        with self._lock:
            if self._halting:
                return
            self._halting = True
        self._recorder.record(Halting(self._recorder.clock.now(), reason))
        threading.Thread(target=self._end_everything, args=(reason in ("failed", "restart"),), daemon=True).start()

    def end_one(self, child: Child) -> None:
        """End one rank and its descendants, unless a halt is already doing so."""
        if not self._halting:
            self._mark_signalled([child], ask_first=True)
            tag = self._run.tag + child.source

            def find() -> list[Process]:
                found = self._system.tagged(tag)
                return [process for process in found if found[process] == tag or process == child.process]

            end_all(self._system, find, self._plan.run.policy.stop_grace)

    def _activate(self) -> bool:
        """Get the variables of `activate` and conda. If that fails, the first process is recorded as failed."""
        host = self._plan.host
        if any(host.activation) and host.processes:
            from launcher.host.system import activation

            try:
                self._base = activation.variables(self._system, host.activation, host.workdir)
            except DdpctlError as error:
                child = Child(self._recorder, host.processes[0].source, self._wake)
                child.refuse(error.findings[0].message)
                self._children = [("rank", child)]
                return False
            # The system's folder would hide the tools that `activate` has put first.
            self._path_first = tuple(folder for folder in host.path_first if folder not in ("/bin", "/usr/bin"))
        return True

    def _spawn_all(self) -> None:
        for process in self._plan.host.processes if self._activate() else ():
            child = None if process.role == "worker" else self.spawn(process)
            if child and process.ready:
                self._await_port(child, process.ready)
        self._spawned = True
        self._wake()
        # A prefix may ask Linux to kill it when its parent dies, and Linux takes this thread for the parent.
        for _, child in self._children if self._plan.host.prefixed else ():
            child.finished.wait()

    def _await_port(self, child: Child, where: Endpoint) -> None:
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
                self._recorder.record(Reached(self._recorder.clock.now(), child.source))

    def _end_everything(self, ask_first: bool) -> None:
        try:
            children = [child for _, child in self._children]
            self._mark_signalled(children, ask_first)
            roots = [child.process for child in children if child.process]
            wrappers = self._wrappers(children)

            def find() -> set[Process]:
                found = set(self._system.tagged(self._run.tag, roots))
                return found - wrappers or found

            _, self.survivors = end_all(self._system, find, self._plan.run.policy.stop_grace)
            for child in children:
                child.finished.wait(2)
                child.drain(2)
            self._recorder.account()
        finally:
            self._gone = True
            self._wake()

    def _wrappers(self, children: list[Child]) -> set[Process]:
        """The processes of `prefix` that stay around a rank. They are ended last, since some kill it as they die."""
        ranks = [child for child in children if self._plan.host.prefixed and child.running and is_rank(child.source)]
        inner = {child.process: stacks.hooked(self._run, child.source) for child in ranks if child.process}
        return {outer for outer, python in inner.items() if python not in (None, outer)}

    def _mark_signalled(self, children: list[Child], ask_first: bool) -> None:
        # The culprit may not have printed its exception yet, and a signal would keep it from doing so.
        ranks = [child.source for child in children if ask_first and child.running and is_rank(child.source)]
        found = stacks.take_stacks(self._run, ranks, STACK_WAIT)
        for child in children:
            unwinding = stacks.unwinding(self._run, child.source) if child.source in found else None
            child.mark_signalled(unwinding, found.get(child.source))

    def _as_failure(self, role: Role, exited: Exited) -> Failure:
        # torchrun only ever passes on the failure of another.
        victim = role == "torchrun" or is_victim(exited.stderr)
        errors = re.findall(_ERROR_LINE, exited.stderr) if self._plan.run.policy.on_exit else []
        error = errors[-1][:500] if errors else ""
        return Failure(self._plan.host.name, exited.source, exited.began, exited.code, victim, error)

"""Finding and holding a job's ports, and dealing with whoever has them."""

from __future__ import annotations

import contextlib
import errno
import socket

from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.facts import Port, PortHolder
from launcher.host.agent.session import Session
from launcher.host.net.probes import Answerer
from launcher.host.net.sockets import listen
from launcher.host.runs.cleanup import STALE_GRACE, end_all, run_of
from launcher.host.runs.journal import read_history
from launcher.host.runs.rundir import JobDir

SEARCH = 2000


class Ports:
    def __init__(self, session: Session) -> None:
        self._session, self._system = session, session.system
        self.answerer = Answerer()

    def any(self) -> int:
        server = listen("", 0)
        self.answerer.hold(server)
        return int(server.getsockname()[1])

    def take(self, number: int, *, pinned: bool, clear: bool) -> Port:
        """Holds that port, or unless it is pinned the next free one."""
        port = self._try(number)
        if not port.free and (pinned or (clear and port.job is None)):
            holder = self._system.port_holder(number)
            cleared = clear and holder is not None and self._end_if_stale(holder)
            port = self._try(number) if cleared else port._replace(holder=holder)
        if port.free or pinned:
            return port
        for other in range(number + 1, min(number + SEARCH, 65536)):
            if (port := self._try(other)).free:
                return port
        raise Refused(Finding(f"no port is free from {number} on", "set master_port"))

    def evict(self, number: int) -> Port:
        """End the holder, as the user asked. Workers that it forked may hold the port too."""
        for _ in range(10):
            holder = self._system.port_holder(number)
            if not holder or not (process := holder.process):
                break
            try:
                self._system.terminate(process)
            except PermissionError:
                break
            end_all(self._system, lambda p=process: [p] if self._system.alive(p) else [], STALE_GRACE)  # type: ignore[misc]
        return self.take(number, pinned=True, clear=False)

    def _try(self, number: int) -> Port:
        if job := self._promised().get(number):  # its rank may be opening it at this very moment
            return Port(number, False, job=job)
        server: socket.socket | None = None
        try:
            server = None if self._system.hides_listener(number) else listen("", number)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
        # And after binding: a launch writes its plan before it lets go of its ports.
        job = self._promised().get(number)
        if server and job is None:
            self.answerer.hold(server)
            return Port(number)
        if server:
            server.close()
        return Port(number, False, job=job)

    def _promised(self) -> dict[int, str]:
        """Returns the ports of live runs, whose ranks may take minutes to open them."""
        promised: dict[int, str] = {}
        for job in JobDir.all(self._system, self._session.state):
            with contextlib.suppress(OSError, ValueError, DdpctlError):
                run = job.find(None)
                if not run or not job.active(run) or read_history(run).ended:
                    continue
                if (plan := run.plan()).host.machine == self._system.machine_id():
                    promised.update(dict.fromkeys(plan.host.ports, plan.run.job))
        return promised

    def _end_if_stale(self, holder: PortHolder) -> bool:
        tag = holder.process and self._system.tagged(self._session.state).get(holder.process)
        if not tag or (run := run_of(self._system, tag)).alive():
            return False
        end_all(self._system, lambda: self._system.tagged(run.tag), STALE_GRACE)
        return True

"""What the calls of one agent share."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable, TypeVar, cast

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Identity
from launcher.host.runs.rundir import JobDir
from launcher.host.system.base import System

T = TypeVar("T")


class Session:
    def __init__(self, system: System, library: str, state: str) -> None:
        self.system, self.library, self.state = system, library, state
        self.closing = threading.Event()  # the controller has gone: a long call should give up
        self.cleanup = contextlib.ExitStack()  # closed when the agent ends
        self.launching: str | None = None  # with a claim: the file that `ddpctl stop` deletes
        self._kept: dict[str, object] = {}

    def keep(self, key: str, make: Callable[[], T]) -> T:
        """Returns an object that lasts from call to call, and makes it the first time."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def holding(self, purpose: str) -> contextlib.ExitStack:
        """Returns the resources held for a purpose. A later call closes them, or else the agent's end does."""
        return self.keep(purpose, lambda: self.cleanup.enter_context(contextlib.ExitStack()))

    def check_not_stopped(self) -> None:
        if self.launching and not os.path.exists(self.launching):
            raise Refused(Finding("the launch was ended by `ddpctl stop`"))

    def job(self, job: str, host: str) -> JobDir:
        return JobDir.of(self.system, self.state, job, host)

    def folder(self, path: str) -> str:
        """Makes a path from the hosts file absolute. A relative one starts at the home."""
        return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))

    def identity(self) -> Identity:
        system = self.system
        return Identity(
            family=system.family,
            arch=system.arch(),
            machine=system.machine_id(),
            home=os.path.expanduser("~"),
            library=self.library,
            state=self.state,
        )

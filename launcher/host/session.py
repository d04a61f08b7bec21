"""What the calls of one agent share."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, NamedTuple, TypeVar, cast

from launcher.contract.facts import Identity
from launcher.host.rundir import JobDir
from launcher.host.system.base import System

T = TypeVar("T")


class Reply(NamedTuple):
    """A call's result, with raw bytes beside it."""

    data: Any
    blob: bytes


class Session:
    def __init__(self, system: System, library: str, state: str, emit: Callable[[Any, bytes], None]) -> None:
        self.system, self.library, self.state = system, library, state
        self.blob = b""  # the raw bytes that came with the current call
        self.closing = threading.Event()  # the controller has gone: a long call should give up
        self.cleanup = contextlib.ExitStack()  # closed when the agent ends
        self._emit = emit
        self._kept: dict[str, object] = {}

    def emit(self, data: Any, blob: bytes = b"") -> None:
        """Send the controller an item ahead of the result."""
        self._emit(data, blob)

    def keep(self, key: str, make: Callable[[], T]) -> T:
        """An object that lasts from call to call."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(T, self._kept[key])

    def holding(self, purpose: str) -> contextlib.ExitStack:
        """Things to let go of together: when a later call closes this, or when the agent ends."""
        return self.keep(purpose, lambda: self.cleanup.enter_context(contextlib.ExitStack()))

    def job(self, job: str, host: str) -> JobDir:
        return JobDir.of(self.system, self.state, job, host)

    def folder(self, path: str) -> str:
        """A path from the hosts file, made absolute. A relative one starts at the home."""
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

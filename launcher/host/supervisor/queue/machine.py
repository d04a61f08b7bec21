"""What a queued run asks of its host besides the claims: the GPUs that processes use, and free ports."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection

from launcher.contract.queue import GpuProcess
from launcher.host.net.sockets import listen
from launcher.host.runs.occupancy import gpu_processes
from launcher.host.system.base import System

# nvidia-smi is costly, so its answer is kept longer while the processes that it listed are known to live.
FRESH_FOR, UNCHANGED_FOR = 0.5, 5.0


class ThisMachine:
    def __init__(self, system: System, has_gpus: bool) -> None:
        self.processes: tuple[GpuProcess, ...] = ()
        self._system, self._has_gpus = system, has_gpus
        self._claimed: set[str] | None = None
        self._asked_at = 0.0

    def used(self, claimed: Collection[str], *, to_book: bool) -> Collection[int]:
        if self._has_gpus and (set(claimed) != self._claimed or self._is_stale(to_book)):
            self.processes = gpu_processes()
            self._claimed, self._asked_at = set(claimed), time.monotonic()
        return {process.gpu for process in self.processes}

    def free_ports(self, count: int) -> tuple[int, ...]:
        with contextlib.ExitStack() as held:
            return tuple(held.enter_context(listen("", 0)).getsockname()[1] for _ in range(count))

    def _is_stale(self, to_book: bool) -> bool:
        age = time.monotonic() - self._asked_at
        if age <= FRESH_FOR:
            return False
        return to_book or age > UNCHANGED_FOR or not all(self._system.identify(each.pid) for each in self.processes)

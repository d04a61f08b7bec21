"""The stages' connections: each rank sends to the next, and the last one to rank 0."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from launcher.serve.step import Step

# How long the fastest rank waits for the slowest to load. The supervisor ends the wait if a rank dies.
_LOADING = timedelta(hours=12)


class StageLost(Exception):
    """A neighbour died or fell silent."""


def join() -> None:
    """Called before loading, because a rank that dials long before rank 0 listens backs off for many seconds."""
    dist.init_process_group("gloo", timeout=_LOADING)


class Ring:
    """Made by all ranks together, once they have loaded."""

    def __init__(self, timeout: float) -> None:
        dist.barrier()
        self._group = dist.new_group(timeout=timedelta(seconds=timeout))
        rank, size = dist.get_rank(), dist.get_world_size()
        self._previous, self._next = (rank - 1) % size, (rank + 1) % size
        self._timeout = timeout
        self._sending = threading.Lock()

    def listen(self, deliver: Callable[[Step | StageLost], None]) -> None:
        """Receives on a thread of its own, so that a batch crosses the network while the one before is computed."""

        def guarded(loop: Callable[[], None]) -> None:
            try:
                while True:
                    loop()
            except StageLost as error:
                deliver(error)

        for loop in (lambda: deliver(self._receive()), self._beat):
            threading.Thread(target=guarded, args=(loop,), daemon=True).start()

    def send(self, step: Step) -> None:
        self._send(step.encode())

    def _beat(self) -> None:
        # A Gloo receive that times out closes its connection for good, so no link may stay idle.
        time.sleep(self._timeout / 6)
        self._send(bytearray())

    def _send(self, message: bytearray) -> None:
        try:
            with self._sending:
                self._group.send([torch.tensor([len(message)])], self._next, 0).wait()
                if message:
                    self._group.send([torch.frombuffer(message, dtype=torch.uint8)], self._next, 0).wait()
        except RuntimeError as error:
            raise self._lost(self._next, error) from None

    def _receive(self) -> Step:
        length = torch.zeros(1, dtype=torch.int64)
        try:
            while not length.item():
                self._group.recv([length], self._previous, 0).wait()
            message = bytearray(length.item())
            self._group.recv([torch.frombuffer(message, dtype=torch.uint8)], self._previous, 0).wait()
        except RuntimeError as error:
            raise self._lost(self._previous, error) from None
        return Step.decode(message)

    def _lost(self, stage: int, error: RuntimeError) -> StageLost:
        silent = "Timed out" in str(error) or "timeout" in str(error)
        return StageLost(f"lost stage {stage}: {f'Timed out after {self._timeout:g} s' if silent else error}")

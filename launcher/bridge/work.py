"""The handle of a call that is under way."""

from __future__ import annotations

import contextlib
import datetime
import threading
import time
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist

from .mesh import BridgeError, Mesh
from .staging import Stage


class Work(dist.Work):
    def __init__(self, mesh: Mesh, key: str, stage: Stage, results: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.key, self.source = key, -1
        self._mesh, self._stage, self._results = mesh, stage, list(results)
        self._is_done, self._running = False, threading.Lock()  # an `Event` costs several times as much
        self._running.acquire()
        self._error: Exception | None = None
        self._future: Any = None

    def run(self, steps: Sequence[Callable[[], object]]) -> None:
        try:
            with torch.inference_mode():
                for step in steps:
                    step()
        except Exception as error:
            self._error = error
            self._mesh.fail(f"Connection closed by peer: {self._mesh.layout.name(self._mesh.rank)} failed: {error}")
        self._is_done = True
        self._running.release()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else -1
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread:
            self._mesh.blocked_on = (self.key, time.monotonic())
        try:
            if not self._await(seconds):
                raise BridgeError(f"Timed out waiting {seconds:g} s for a call on the bridge")
        finally:
            if in_main_thread:
                self._mesh.blocked_on = None
        if self._error:
            raise self._error
        self._stage.copy_back()
        if isinstance(self._future, _FutureOfWait) and not self._future.done():
            self._future.set_result(self._results)
        return True

    def is_completed(self) -> bool:
        return self._is_done and (self._error is not None or self.wait())

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        return self.source

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None and self._stage.has_copies_back:
            self._future = _FutureOfWait(self)
            if torch._C._current_autograd_node() is None:
                self.wait()
            else:
                # DDP waits for its buckets in a callback that it queues after this one.
                torch.autograd.Variable._execution_engine.queue_callback(self.wait)
        elif self._future is None:
            finished = torch.futures.Future()
            # Only an error that a callback raises reaches those who wait in C++, as DDP does.
            self._future = finished.then(lambda _: self.result())
            # Not in the group's thread, because a callback may wait for another collective.
            threading.Thread(target=self._announce, args=(finished,), name="bridge future", daemon=True).start()
        return self._future

    def _await(self, seconds: float = -1) -> bool:
        if not self._is_done and self._running.acquire(timeout=seconds):
            self._running.release()
        return self._is_done

    def _announce(self, finished: Any) -> None:
        self._await()
        finished.set_result(None)


class _FutureOfWait(torch.futures.Future):
    """Completed by `Work.wait`, and so in a thread that may use the device."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work: Work | None = work

    def wait(self) -> Any:
        if self._work:
            self._work.wait()
        return super().wait()

    def set_result(self, result: Any) -> None:
        self._work = None  # or the two would keep each other, and the tensors, until a garbage collection
        super().set_result(result)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        if self._work is None:
            return super().then(callback)
        child = _FutureOfWait(self._work)

        def complete(chained: Any) -> None:
            try:
                child.set_result(chained.value())
            except Exception as error:
                with contextlib.suppress(RuntimeError):  # it is set already if one of its own callbacks raised
                    child.set_exception(error)

        super().then(callback).add_done_callback(complete)
        return child

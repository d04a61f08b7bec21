"""One process of a job: started, logged and waited for."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import IO, Callable

from launcher.contract.facts import Process
from launcher.contract.history import Exited, Spawned, Unwinding
from launcher.host.runs.lines import REDRAWN, LineCutter
from launcher.host.supervisor.recorder import Recorder

TAIL_BYTES = 12 * 1024
# Stderr that is this much older than a rank's last output has nothing to do with its end.
TAIL_SECONDS = 20.0
CANNOT_START = 127


class Child:
    def __init__(self, recorder: Recorder, source: str, on_exit: Callable[[], None]) -> None:
        self.source = source
        self.process: Process | None = None
        self.exited: Exited | None = None
        self.finished = threading.Event()
        self.reached = False
        self.last_output = time.monotonic()
        self._recorder = recorder
        self._on_exit = on_exit
        recorder.open_log(source)
        self._tail: deque[tuple[float, bytes]] = deque()
        self._tail_size = 0
        self._pumps: list[threading.Thread] = []
        self._gone = self._reading_stderr = False
        self._ended_by_us = False
        self._last_seen: tuple[Unwinding | None, str | None] = (None, None)

    @property
    def running(self) -> bool:
        return self.process is not None and not self._gone

    def start(self, argv: Sequence[str], cwd: str, env: Mapping[str, str], generation: int) -> None:
        recorder = self._recorder
        system = recorder.run.system
        try:
            popen = system.spawn(argv, cwd, env)
        except (OSError, ValueError) as error:
            self.refuse(f"ddpctl could not start {argv[0]}: {error}")
            return
        self.process = system.identify(popen.pid) or Process(popen.pid, "")
        recorder.record(Spawned(recorder.clock.now(), self.source, self.process, generation))
        # Two pipes, so that a progress bar on stderr cannot tear a line on stdout.
        for pipe in (popen.stdout, popen.stderr):
            self._pumps.append(threading.Thread(target=self._pump, args=(pipe, pipe is popen.stderr), daemon=True))
            self._pumps[-1].start()
        threading.Thread(target=self._wait, args=(popen.wait,), daemon=True).start()

    def refuse(self, reason: str) -> None:
        """Record it as a process that could not be started."""
        self._keep(self._recorder.hide(reason).encode() + b"\n", is_stderr=True)
        self._finish(CANNOT_START, self._recorder.clock.now())

    def mark_signalled(self, unwinding: Unwinding | None = None, stack: str | None = None) -> None:
        """Note that the supervisor is about to end it, and what it was doing."""
        if self._gone or self._ended_by_us:
            return
        # It may have ended by itself so recently that its waiter has not run yet.
        if self.process and self._recorder.run.system.alive(self.process):
            self._ended_by_us, self._last_seen = True, (unwinding, stack)

    def drain(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for pump in self._pumps:
            pump.join(max(0.0, deadline - time.monotonic()))

    def _pump(self, pipe: IO[bytes], is_stderr: bool) -> None:
        cutter = LineCutter(self._recorder.secrets, REDRAWN)
        streak = 0
        with pipe:
            while data := os.read(pipe.fileno(), 65536):
                now = time.monotonic()
                streak = streak + 1 if now - self.last_output < 0.02 else 0
                self.last_output = now
                if is_stderr:
                    self._reading_stderr = True
                self._keep(cutter.feed(data, now), is_stderr)
                if is_stderr:
                    self._reading_stderr = False
                if streak > 50 and len(data) < 16384:
                    # An unbuffered rank writes a few bytes at a time. A short pause gathers many writes into one.
                    time.sleep(0.002)
        self._keep(cutter.finish(), is_stderr)

    def _keep(self, lines: bytes, is_stderr: bool) -> None:
        if not lines:
            return
        now = self._recorder.clock.now()
        if is_stderr:  # first, since a slow disk may hold up the log until the exit has been recorded
            self._tail.append((now, lines[-TAIL_BYTES:].replace(REDRAWN, b"\n")))
            self._tail_size += len(self._tail[-1][1])
            while self._tail_size - len(self._tail[0][1]) >= TAIL_BYTES:
                self._tail_size -= len(self._tail.popleft()[1])
        self._recorder.write(self.source, lines, now)

    def _wait(self, wait: Callable[[], int]) -> None:
        returncode = wait()
        self._gone = True
        now = self._recorder.clock.now()
        if returncode or self._ended_by_us:
            self._await_stderr()
        self._finish(returncode, now)

    def _await_stderr(self) -> None:
        """Wait for the rest of stderr: only until it is quiet, because descendants may keep it open."""
        quiet = 0
        # A deadline in seconds could pass on a loaded host before the reading thread had run at all.
        for _ in range(50):
            self._pumps[1].join(0.02)
            quiet = 0 if self._reading_stderr else quiet + 1
            if quiet == 10:
                return

    def _finish(self, returncode: int, now: float) -> None:
        recorder = self._recorder
        oldest = now - (time.monotonic() - self.last_output) - TAIL_SECONDS
        tail = [(at, text) for at, text in self._tail.copy() if at >= oldest] if returncode or self._ended_by_us else []
        onsets = [min(at, now) for at, text in tail if b"Traceback (most recent call last)" in text]
        unwinding, stack = self._last_seen
        if unwinding and unwinding.traceback:
            unwinding = unwinding._replace(traceback=recorder.hide(unwinding.traceback)[-TAIL_BYTES:])
        exited = Exited(
            time=now,
            source=self.source,
            code=128 - returncode if returncode < 0 else returncode,
            signal=recorder.run.system.signal_name(returncode),
            ended_by_us=self._ended_by_us,
            onset=onsets[-1] if onsets and (returncode == 1 or self._ended_by_us) else None,
            stderr=b"".join(text for _, text in tail)[-TAIL_BYTES:].decode("utf-8", "replace"),
            unwinding=unwinding,
            stack=stack,
        )
        recorder.hide_in(recorder.run.file(f"error-{self.source}.json"))  # where torch's `@record` puts exceptions
        recorder.record(exited)
        self.exited = exited
        self.finished.set()
        self._on_exit()

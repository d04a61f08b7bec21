"""Running one of llama.cpp's programs so that the rank ends as the program does."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

# RDMA would go around the tunnel. For a backtrace, ggml would attach a debugger before it exits.
_VARIABLES = {"GGML_RPC_NO_RDMA": "1", "GGML_NO_BACKTRACE": "1"}
_TELLING = re.compile(r"error loading|error while|error:|failed to|couldn't bind|version mismatch", re.IGNORECASE)
_TIME_AND_LEVEL = re.compile(r"^[\d.]+ [A-Z] ")


class Program:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        # llama.cpp tells OpenMP how many threads to use, so the variable alone would have no effect.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        argv = [*argv, "--threads", threads] if threads.isdigit() and int(threads) else argv
        self._name = os.path.basename(argv[0])
        self._process = subprocess.Popen(argv, env={**os.environ, **_VARIABLES, **env}, stderr=subprocess.PIPE)
        signal.signal(signal.SIGTERM, self._on_stop)

    def follow(self) -> NoReturn:
        """Pass its stderr on until it ends. It is meant to run for ever, so an exit with 0 is a failure too."""
        assert self._process.stderr
        last: deque[str] = deque(maxlen=30)
        for line in self._process.stderr:
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
            last.append(line.decode("utf-8", "replace").strip())
        code = self._process.wait()
        if code < 0:
            _die_of(-code)
        print(f"{self._name} ended: {first_error(last) or f'exit code {code}'}", file=sys.stderr)
        sys.exit(code if 0 < code < 256 else 1)

    def _on_stop(self, number: int, _: object) -> None:
        # It has nothing to save, and would abort as it freed its memory on workers that are being stopped too.
        self._process.kill()
        _die_of(number)


def first_error(lines: Iterable[str]) -> str | None:
    """Finds the line with the reason. Each caller then adds a vaguer one, and the root cause shows only the last."""
    return next((_TIME_AND_LEVEL.sub("", line) for line in lines if _TELLING.search(line)), None)


def _die_of(number: int) -> None:
    faulthandler.disable()  # this process's stack says nothing about the program's crash
    if number != getattr(signal, "SIGKILL", None):
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)

"""Asking ranks for their Python stacks, through the hook that each loaded at its start."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterable

from launcher.contract.facts import Process
from launcher.contract.history import Unwinding
from launcher.contract.records import from_data
from launcher.host.rundir import RunDir

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
MAX_STACK = 32 * 1024
NOT_PYTHON = "(no stack: it is not a Python process, is still starting, or runs with -I, -E or -S)"
SUSPENDED = "(no stack: the process is suspended, by SIGSTOP or a debugger)"
ENDED = "(no stack: the process has just ended)"
NO_ANSWER = "(no stack: the process does not answer; it may be stuck in a driver or on a disk, or the disk is full)"


def prefix(run: RunDir, source: str) -> str:
    return os.path.join(run.stacks, source)


def forget(run: RunDir, source: str) -> None:
    for suffix in (".pid", ".stack", ".exception"):
        with contextlib.suppress(OSError):
            os.remove(prefix(run, source) + suffix)


def take_stacks(run: RunDir, sources: Iterable[str], patience: float = 2.0) -> dict[str, str]:
    system = run.system
    stacks: dict[str, str] = {}
    offsets: dict[str, int] = {}
    asked: dict[str, Process] = {}
    asked_gently: set[str] = set()
    for source in sources:
        process = _hooked(run, source)
        usage = system.usage(process.pid) if process else None
        if process is None:
            stacks[source] = NOT_PYTHON
        elif usage and usage.suspended:
            stacks[source] = SUSPENDED
        else:
            with contextlib.suppress(OSError):
                os.remove(prefix(run, source) + ".exception")
            offsets[source] = len(_read(prefix(run, source) + ".stack"))
            asked[source] = process
            if system.wake_hook(process, prefix(run, source)):
                asked_gently.add(source)
            else:
                system.request_stack(process)

    deadline = time.monotonic() + patience
    texts = dict.fromkeys(offsets, "")
    while offsets:
        time.sleep(0.02)
        silent = [source for source, text in texts.items() if text in ("", ENDED)]
        # Before reading, so that a dump written just before the end is not missed.
        ended = [source for source in silent if not system.alive(asked[source])]
        before, texts = texts, {s: _read(prefix(run, s) + ".stack")[offset:] for s, offset in offsets.items()}
        texts.update({source: ENDED for source in ended if not texts[source]})
        # The signal interrupts the rank and tells less, so it is only for one that holds on to the GIL.
        if time.monotonic() > deadline - patience / 2:
            for source in [source for source in asked_gently if not texts[source]]:
                asked_gently.remove(source)
                system.request_stack(asked[source])
        # A dump has no end mark: it is complete when it stops growing.
        if (all(texts.values()) and texts == before) or time.monotonic() > deadline:
            break
    return {**stacks, **{source: text[-MAX_STACK:] or NO_ANSWER for source, text in texts.items()}}


def unwinding(run: RunDir, source: str) -> Unwinding | None:
    """What the last request found, unless the rank held on to the GIL."""
    try:
        return from_data(Unwinding, json.loads(_read(prefix(run, source) + ".exception")))
    except ValueError:
        return None


def _hooked(run: RunDir, source: str) -> Process | None:
    pid = _read(prefix(run, source) + ".pid").strip()
    # A bare pid will do: callers ask only about live ranks, and a request harms no process.
    return run.system.identify(int(pid)) if pid.isdigit() else None


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""

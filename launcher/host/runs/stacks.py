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
from launcher.host.runs.rundir import RunDir, names_in

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "hook")
# The modules of `hook/_ddpctl` that every rank loads. `groups` is last, so that it sees the script's own arguments.
EXTENSIONS = ("open_files", "gloo", "gpu", "own_code", "local_rank", "children", "debugger", "groups")
MAX_STACK = 32 * 1024
NOT_PYTHON = "(no stack: it is not a Python process, is still starting, or runs with -I, -E or -S)"
SUSPENDED = "(no stack: the process is suspended, by SIGSTOP or a debugger)"
ENDED = "(no stack: the process has just ended)"
NO_ANSWER = "(no stack: the process does not answer; it may be stuck in a driver or on a disk, or the disk is full)"


def prefix(run: RunDir, source: str) -> str:
    return os.path.join(run.stacks, source)


def clear(run: RunDir, source: str) -> None:
    groups = [
        name[len(source) :]
        for name in names_in(run.stacks)
        if name.startswith(f"{source}.") and name.endswith(".group")
    ]
    for suffix in (".pid", ".stack", ".exception", ".torch", *groups):
        with contextlib.suppress(OSError):
            os.remove(prefix(run, source) + suffix)


def take_stacks(run: RunDir, sources: Iterable[str], timeout: float = 2.0) -> dict[str, str]:
    system = run.system
    stacks: dict[str, str] = {}
    offsets: dict[str, int] = {}
    asked: dict[str, Process] = {}
    woken: set[str] = set()
    for source in sources:
        process = hooked(run, source)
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
                woken.add(source)
            else:
                system.request_stack(process)

    deadline = time.monotonic() + timeout
    texts = dict.fromkeys(offsets, "")
    while offsets:
        time.sleep(0.02)
        silent = [source for source, text in texts.items() if text in ("", ENDED)]
        # Before reading, so that a dump written just before the end is not missed.
        ended = [source for source in silent if not system.alive(asked[source])]
        before, texts = texts, {s: _read(prefix(run, s) + ".stack")[offset:] for s, offset in offsets.items()}
        texts.update({source: ENDED for source in ended if not texts[source]})
        # The signal interrupts the rank and tells less, so it is only for one that holds on to the GIL.
        if time.monotonic() > deadline - timeout / 2:
            for source in [source for source in woken if not texts[source]]:
                woken.remove(source)
                system.request_stack(asked[source])
        # A dump has no end mark: it is complete when it stops growing.
        if (all(texts.values()) and texts == before) or time.monotonic() > deadline:
            break
    return {**stacks, **{source: text[-MAX_STACK:] or NO_ANSWER for source, text in texts.items()}}


def unwinding(run: RunDir, source: str) -> Unwinding | None:
    """The exception that the last request found. None if the rank held the GIL, so that its hook could not answer."""
    try:
        return from_data(Unwinding, json.loads(_read(prefix(run, source) + ".exception")))
    except ValueError:
        return None


def hooked_pid(run: RunDir, source: str) -> int | None:
    """The pid of the rank's Python, as that process knows it."""
    pid = _read(prefix(run, source) + ".pid").strip()
    return int(pid) if pid.isdigit() else None


def hooked(run: RunDir, source: str) -> Process | None:
    pid = hooked_pid(run, source)
    # A bare pid will do: callers ask only about live ranks, and a request harms no process.
    return None if pid is None else run.system.identify_own(pid, run.tag + source)


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""

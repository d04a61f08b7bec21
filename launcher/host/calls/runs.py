"""Claiming, launching, looking at and stopping a job's runs."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from typing import Any

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Claim
from launcher.contract.history import View, outlived
from launcher.contract.plan import Plan, run_number
from launcher.contract.records import from_data
from launcher.host.journal import Reserve, read_history, under_way
from launcher.host.rundir import RunDir, take_lock
from launcher.host.session import Session
from launcher.host.sweep import KILL_WAIT, end_leftovers
from launcher.host.views import VitalsMeter, view_of

BEGIN_WAIT = 60.0


def claim(session: Session, job: str, host: str, wait: float) -> Claim:
    """Become the only controller that may start this job here, until the launch or the agent's end."""
    folder = session.job(job, host)
    os.makedirs(folder.path, exist_ok=True)
    session.holding("claim").close()
    descriptor = take_lock(session.system, folder.claim, wait)
    if descriptor is None:
        return Claim(False)
    session.holding("claim").callback(os.close, descriptor)
    runs = folder.runs()
    leftovers, survivors = end_leftovers(folder) if runs else (0, [])
    if survivors:
        raise Refused(outlived(survivors))
    for run in runs:
        # Its supervisor never began. Under our claim it would pass for one that is about to, and keep its ports.
        if not os.path.exists(run.journal) and not run.alive():
            run.remove()
    live = tuple(run.name for run in runs if under_way(run))
    return Claim(True, live, run_number(runs[-1].name) if runs else 0, leftovers)


def release(session: Session) -> None:
    session.holding("ports").close()
    session.holding("claim").close()


def launch(session: Session, plan: dict[str, Any], secrets: dict[str, str]) -> None:
    parsed = from_data(Plan, plan)
    folder = session.job(parsed.run.job, parsed.host.name)
    run = folder.run(parsed.run.run)
    is_new = not os.path.exists(run.path)
    try:
        os.makedirs(parsed.host.workdir, exist_ok=True)
        os.makedirs(run.path, 0o700, exist_ok=True)
        Reserve(run).set_aside(len(parsed.host.processes))
        run.create(parsed)
    except OSError:
        if is_new:
            run.remove()
        raise
    # From here on the plan keeps other jobs off the ports.
    session.holding("ports").close()
    before = _size(run.journal)
    runner = os.path.join(session.library, "run.py")
    argv = [sys.executable, "-I", "-S", "-X", "utf8", runner, "launcher.host.supervisor", run.path]
    complaints = run.file("supervisor.log")
    complained = _size(complaints)
    session.system.spawn_detached(argv, json.dumps(secrets).encode(), complaints)
    deadline = time.monotonic() + BEGIN_WAIT
    while _size(run.journal) == before:
        if time.monotonic() > deadline or (_size(complaints) > complained and not run.alive()):
            time.sleep(0.1)
            if _size(run.journal) == before:
                raise Refused(Finding(f"the supervisor did not start: {_last_line(complaints)}", f"read {complaints}"))
        time.sleep(0.01)
    session.holding("claim").close()
    folder.prune(parsed.run.policy.keep_runs)


def view(session: Session, job: str, host: str, run: str | None, vitals: bool = False) -> View | None:
    folder = session.job(job, host)
    found = folder.find(run)
    if found is None:
        return None
    seen = view_of(folder, found)
    return seen._replace(vitals=session.keep("vitals", VitalsMeter).read(found, seen)) if vitals else seen


def views(session: Session, job: str, host: str) -> list[View]:
    folder = session.job(job, host)
    return [view_of(folder, run) for run in folder.runs()]


def plan(session: Session, job: str, host: str, run: str) -> Plan | None:
    found = session.job(job, host).find(run)
    return found.plan() if found else None


def stacks(session: Session, job: str, host: str, run: str) -> dict[str, str]:
    from launcher.host.stacks import take_stacks

    found = session.job(job, host).run(run)
    lives = read_history(found).lives.items()
    return take_stacks(found, [source for source, life in lives if source.isdigit() and not life.exited])


def stop(session: Session, job: str, host: str, run: str | None = None) -> dict[str, Any]:
    """Stop that run, or every live one, and check that nothing is left."""
    folder = session.job(job, host)
    live = [found for found in folder.live() if run in (None, found.name)]
    was_running = any(not read_history(found).ended for found in live)
    for found in live:
        found.request_stop()
    for found in live:
        _await_end(session, found)
    latest = folder.find(None)
    leftovers, survivors = end_leftovers(folder, latest.plan().run.policy.stop_grace) if latest else (0, [])
    return {"was_running": was_running, "leftovers": leftovers, "survivors": survivors}


def _await_end(session: Session, run: RunDir) -> None:
    deadline = time.monotonic() + run.plan().run.policy.stop_grace + KILL_WAIT + 10
    while run.alive() and not session.closing.wait(0.02):
        if time.monotonic() > deadline:
            begun = read_history(run).begun
            if begun:
                run.system.kill(begun.supervisor)
            time.sleep(0.5)
            return


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _last_line(path: str) -> str:
    with contextlib.suppress(OSError, IndexError), open(path, errors="replace") as file:
        return file.read().strip().splitlines()[-1]
    return "it wrote nothing"

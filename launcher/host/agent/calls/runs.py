"""Claiming, launching, looking at and stopping a job's runs."""

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Claim
from launcher.contract.history import View, outlived
from launcher.contract.plan import ON_EXIT_TIMEOUT, Plan, run_number
from launcher.contract.sources import is_rank
from launcher.contract.sync import Copy
from launcher.host.agent.libraries import prune_libraries
from launcher.host.agent.session import Session
from launcher.host.runs import record as records
from launcher.host.runs.cleanup import KILL_WAIT, end_leftovers
from launcher.host.runs.journal import Reserve, read_history, under_way
from launcher.host.runs.rundir import JobDir, RunDir, in_use_lock, is_locked, take_lock, write_whole
from launcher.host.runs.views import VitalsMeter, view_of

BEGIN_WAIT = 60.0
CALL_OFF_WAIT = 5.0
SUPERVISOR = "launcher.host.supervisor.main"  # named, because the agent never imports it


class StopResult(NamedTuple):
    was_running: bool
    leftovers: int  # processes of dead runs that were ended too
    survivors: tuple[int, ...]  # pids that outlived SIGKILL


def claim(
    session: Session,
    job: str,
    host: str,
    wait: float,
    copy: Optional[Copy] = None,
    listed: Optional[Sequence[str]] = None,
) -> Claim:
    """Become the only controller that may start this job here, until the launch or the agent's end.

    The answer also says whether `copy` is in place, which saves an unchanged project the sync's round trip.
    With `listed`, the names of the launch's hosts, runs that this machine has under any other name count too.
    """
    folder = session.job(job, host)
    os.makedirs(folder.path, exist_ok=True)
    session.holding("claim").close()
    descriptor = take_lock(session.system, folder.claim, wait)
    if descriptor is None:
        return Claim(False)
    session.holding("claim").callback(os.close, descriptor)
    write_whole(folder.launching, "")
    session.launching = folder.launching
    session.holding("claim").callback(setattr, session, "launching", None)
    runs = folder.runs()
    leftovers, survivors = end_leftovers(folder) if runs else (0, [])
    if survivors:
        raise Refused(outlived(survivors))
    for run in runs:
        # Its supervisor never began. Under our claim it would pass for one that is about to, and keep its ports.
        if not os.path.exists(run.journal) and not run.alive():
            run.remove()
    respelled = [] if listed is None else [run for other in folder.namesakes(listed) for run in other.runs()]
    runs = sorted([*runs, *respelled], key=lambda run: run_number(run.name))
    live = tuple(run.name for run in runs if under_way(run))
    # A live run may still change its files before it is stopped.
    has_copy = copy is not None and not live and _is_in_place(session, copy)
    return Claim(True, live, run_number(runs[-1].name) if runs else 0, leftovers, has_copy)


def release(session: Session) -> None:
    session.holding("ports").close()
    session.holding("claim").close()


def launch(session: Session, plan: Plan, secrets: Mapping[str, str], diff: str = "") -> None:
    """Writes the run directory, starts its supervisor, and releases the claim and the ports."""
    folder = session.job(plan.run.job, plan.host.name)
    run = folder.run(plan.run.run)
    is_new = not os.path.exists(run.path)
    prune_libraries(session)
    try:
        os.makedirs(plan.host.workdir, exist_ok=True)
        os.makedirs(run.path, 0o700, exist_ok=True)
        Reserve(run).set_aside(len(plan.host.processes))
        run.create(plan)
        session.check_not_stopped()  # a stop from here on finds the run
    except (OSError, Refused):
        if is_new:
            run.remove()
        raise
    # From here on the plan keeps other jobs off the ports.
    session.holding("ports").close()
    before = _size(run.journal)
    errors = run.file("supervisor.log")
    errors_before = _size(errors)
    session.system.detach(session.library, SUPERVISOR, run.path, json.dumps(secrets).encode(), errors)
    records.write(run, diff, plan.host.import_path)
    deadline = time.monotonic() + BEGIN_WAIT
    while _size(run.journal) == before:
        if time.monotonic() > deadline or (_size(errors) > errors_before and not run.alive()):
            time.sleep(0.1)
            if _size(run.journal) == before:
                raise Refused(Finding(f"the supervisor did not start: {_last_line(errors)}", f"read {errors}"))
        time.sleep(0.01)
    session.holding("claim").close()
    folder.prune(plan.run.policy.keep_runs)


def view(
    session: Session,
    job: str,
    host: str,
    run: Optional[str],
    vitals: bool = False,
    listed: Optional[Sequence[str]] = None,
) -> Optional[View]:
    """Describes a run: by default the live one, else the latest. `listed` is as for `claim`."""
    own = session.job(job, host)
    folders = [own, *(() if listed is None else own.namesakes(listed))]
    candidates = [(folder, found) for folder in folders if (found := folder.find(run))]
    if not candidates:
        return None
    folder, found = max(candidates, key=lambda each: (each[1].alive(), run_number(each[1].name)))
    seen = view_of(folder, found)
    return seen._replace(vitals=session.keep("vitals", VitalsMeter).read(found, seen)) if vitals else seen


def is_launching(session: Session, job: str, host: str) -> bool:
    """Whether another controller has begun to launch the job."""
    return _launching(session, session.job(job, host))


def views(session: Session, job: str, host: str) -> list[View]:
    folder = session.job(job, host)
    return [view_of(folder, run) for run in folder.runs()]


def plan(session: Session, job: str, host: str, run: str) -> Optional[Plan]:
    found = session.job(job, host).find(run)
    return found.plan() if found else None


def record(session: Session, job: str, host: str, run: str) -> tuple[str, dict[str, str]]:
    """Returns the run's diff, if this host keeps it, and the versions of its packages."""
    return records.read(session.job(job, host).run(run))


def stacks(session: Session, job: str, host: str, run: str) -> dict[str, str]:
    from launcher.host.runs.stacks import take_stacks

    found = session.job(job, host).run(run)
    lives = read_history(found).lives.items()
    return take_stacks(found, [source for source, life in lives if is_rank(source) and not life.exited])


def stop(session: Session, job: str, host: str, run: Optional[str] = None, listed: Sequence[str] = ()) -> StopResult:
    """Stop that run, or every live one, and check that nothing is left."""
    folder = session.job(job, host)
    # The hosts file may have spelled this host otherwise when the run began.
    folders = [folder] if run else [folder, *folder.namesakes(listed)]
    called_off = [each for each in folders if run is None and _call_off(session, each)]
    live = [found for each in folders for found in each.live() if run in (None, found.name)]
    sweeps = [found for each in folders for found in each.runs() if run in (None, found.name)]
    live += [trial for found in sweeps for trial in found.trials() if trial.alive()]
    was_running = bool(called_off) or any(not read_history(found).ended for found in live)
    for found in live:
        found.request_stop()
    for found in live:
        _await_end(session, found)
    latest = folder.find(None)
    if latest and run in (None, latest.name) and latest.plan().run.policy.host_wait is not None:
        latest.request_stop()  # or a controller would start its supervisor again, as after a reboot
    leftovers, survivors = end_leftovers(folder, latest.plan().run.policy.stop_grace) if latest else (0, [])
    return StopResult(was_running, leftovers, tuple(survivors))


def _launching(session: Session, folder: JobDir) -> bool:
    return session.launching != folder.launching and is_locked(session.system, folder.claim)


def _call_off(session: Session, folder: JobDir) -> bool:
    """Ends another controller's launch, which can then start no run here. Returns whether there was one."""
    was_launching = _launching(session, folder)
    deadline = time.monotonic() + CALL_OFF_WAIT
    # More than once, since the claim may be so new that its file is yet to be made.
    while _launching(session, folder) and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            os.remove(folder.launching)
        time.sleep(0.05)
    return was_launching


def _is_in_place(session: Session, copy: Copy) -> bool:
    from launcher.host.agent.workdir import Workdir

    path = session.folder(copy.workdir)
    try:
        return os.path.exists(in_use_lock(path)) and Workdir(session.system, path).is_at(copy.digest)
    except OSError:  # the sync meets the same error, and reports it
        return False


def _await_end(session: Session, run: RunDir) -> None:
    policy = run.plan().run.policy
    deadline = time.monotonic() + policy.stop_grace + KILL_WAIT + 10 + (ON_EXIT_TIMEOUT if policy.on_exit else 0)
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

"""What runs on a host, whichever job it belongs to."""

import contextlib
import os
from typing import NamedTuple

from launcher.contract.errors import DdpctlError
from launcher.contract.facts import Gpu, Memory
from launcher.contract.history import View
from launcher.contract.queue import Occupancy
from launcher.host.agent.session import Session
from launcher.host.runs.occupancy import claims_folder, gpu_processes, occupancy
from launcher.host.runs.rundir import JobDir
from launcher.host.runs.views import view_of
from launcher.host.system.activity import CpuMeter
from launcher.host.system.gpus import gpus


class Reading(NamedTuple):
    cpu_percent: float
    memory: Memory
    gpus: tuple[Gpu, ...]
    occupancy: Occupancy


def read(session: Session, host: str, local: bool) -> Reading:
    found = tuple(gpus())
    folder = claims_folder(session.state, host, local=local, has_gpus=bool(found))
    used = occupancy(session.system, folder, gpu_processes() if found else ())
    return Reading(session.keep("cpu", CpuMeter).percent(), session.system.memory(), found, used)


def cards(session: Session) -> list[Gpu]:
    return gpus()


def jobs(session: Session, host: str) -> list[tuple[str, View]]:
    """Returns the latest run of every job, with the name that this host has in it."""
    by_job: dict[str, list[JobDir]] = {}
    for folder in JobDir.all(session.system, session.state):
        by_job.setdefault(os.path.dirname(folder.path), []).append(folder)
    own = os.path.basename(session.job("job", host).path)
    found = []
    for folders in by_job.values():
        # With a shared home, the other folders are other hosts'. Otherwise they are this one under other names.
        named = [folder for folder in folders if os.path.basename(folder.path) == own]
        for folder in folders:
            with contextlib.suppress(OSError, ValueError, DdpctlError):  # it may be pruned meanwhile
                run = folder.find(None)
                if run and (not named or folder in named or run.plan().host.machine == session.system.machine_id()):
                    found.append((run.plan().host.name, view_of(folder, run)))
    return found

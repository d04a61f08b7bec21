"""Who uses a host's GPUs: the runs that claim them, and any process that nvidia-smi lists."""

from __future__ import annotations

import os

from launcher.contract.queue import GpuProcess, Occupancy
from launcher.host.runs.claims import Claims, printable, shared_folder
from launcher.host.system.activity import user_and_command
from launcher.host.system.base import System
from launcher.host.system.gpus import gpu_users

MAX_CLAIMS = 2000  # that a controller is told of; another user can make any number


def gpu_processes() -> tuple[GpuProcess, ...]:
    users = gpu_users()
    described = {pid: user_and_command(pid) for pid in {user.pid for user in users}}
    found = []
    for pid, gpu, memory in users:
        user, command = (text and printable(text, 200) for text in described[pid])
        found.append(GpuProcess(pid, gpu, user, command, memory))
    return tuple(found)


def claims_folder(state: str, host: str, *, local: bool, has_gpus: bool) -> str:
    """The slots of a `local` host are the user's own. Everything else is shared with the host's other users."""
    return os.path.join(state, "slots", host) if local and not has_gpus else shared_folder()


def occupancy(system: System, folder: str, processes: tuple[GpuProcess, ...]) -> Occupancy:
    claims = sorted(Claims(system, folder).live(), key=lambda claim: claim.ticket or ())
    return Occupancy(folder, tuple(claims[:MAX_CLAIMS]), processes)

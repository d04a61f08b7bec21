"""The memory that stopping a job would free."""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.host.agent.session import Session
from launcher.host.system.gpus import gpu_users


class Held(NamedTuple):
    processes: int
    memory_bytes: int
    on_gpus: list[tuple[int, int]]  # a GPU's number and bytes, for each process that the driver reports them of


def held(session: Session, job: str, host: str, listed: Sequence[str]) -> Held:
    """Adds up the processes of the job's live runs. `listed` is as for `runs.claim`."""
    own, system = session.job(job, host), session.system
    live = [run for folder in (own, *own.namesakes(listed)) for run in folder.runs() if run.alive()]
    pids = {process.pid for run in live for process in system.tagged(run.tag)}
    on_gpus = [(user.gpu, user.memory_bytes) for user in gpu_users() if user.pid in pids and user.memory_bytes]
    return Held(len(pids), sum(map(system.private_memory, pids)), on_gpus)

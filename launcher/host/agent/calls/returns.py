"""What it takes to start a lost host's supervisor again."""

import json
from typing import NamedTuple, Optional

from launcher.contract.plan import Plan
from launcher.contract.records import from_data, to_data
from launcher.host.agent.session import Session
from launcher.host.runs.rundir import write_whole

_FILE = "all-plans.json"


class Launch(NamedTuple):
    """A whole launch, for a host that comes back without its run directory."""

    plans: dict[str, Plan]
    project: Optional[str] = None  # the digest of what was synced


def keep(session: Session, job: str, host: str, run: str, launch: Launch) -> None:
    write_whole(session.job(job, host).run(run).file(_FILE), json.dumps(to_data(launch)))


def recall(session: Session, job: str, host: str, run: str) -> Optional[Launch]:
    try:
        with open(session.job(job, host).run(run).file(_FILE), encoding="utf-8") as file:
            return from_data(Launch, json.load(file))
    except (FileNotFoundError, ValueError):
        return None


def is_wanted(session: Session, job: str, host: str, run: str) -> bool:
    """Whether this host has not been told to stop the run, and has begun no later one."""
    latest = session.job(job, host).find(None)
    return latest is not None and latest.name == run and not latest.stop_requested()

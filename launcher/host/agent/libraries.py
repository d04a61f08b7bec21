"""Removing the host code of releases that no longer connect."""

from __future__ import annotations

import contextlib
import os
import time

from launcher.host.agent.session import Session
from launcher.host.runs.rundir import JobDir, names_in

UNUSED_FOR = 7 * 24 * 3600


def prune_libraries(session: Session) -> None:
    """Marks this agent's own as used. A run does not record which it uses, so none is removed while any is live."""
    folder = os.path.dirname(session.library)
    with contextlib.suppress(OSError):
        os.utime(session.library)
        paths = [os.path.join(folder, name) for name in names_in(folder)]
        unused = [path for path in paths if os.path.getmtime(path) < time.time() - UNUSED_FOR]
        if unused and not any(job.live() for job in JobDir.all(session.system, session.state)):
            import shutil

            for path in unused:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(os.path.join(path, "run.py"))  # first, since a loader takes it for the whole
                shutil.rmtree(path)

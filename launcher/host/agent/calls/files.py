"""Looking for the files that a failed rank did not find."""

import os
from collections.abc import Sequence

from launcher.host.agent.session import Session
from launcher.host.transfer.checkpoints import checkpoints_in


def present(session: Session, workdir: str, paths: Sequence[str]) -> list[str]:
    """Picks the paths that exist here. A folder's comes back with a closing slash."""
    found = {path: os.path.join(workdir, path) for path in paths}
    return [path + "/" * os.path.isdir(full) for path, full in found.items() if os.path.exists(full)]


def checkpoints(session: Session, workdir: str) -> dict[str, str]:
    return checkpoints_in(workdir)

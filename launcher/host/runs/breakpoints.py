"""Finding the ranks that wait in `breakpoint()`. `hook/_ddpctl/debugger.py` describes the files."""

from __future__ import annotations

import contextlib
import os

from launcher.host.runs.rundir import RunDir, names_in


def waiting(run: RunDir) -> dict[str, str]:
    """Returns the prefix of each waiting rank's files, by source."""
    stems = (name.removesuffix(".prompt") for name in names_in(run.stacks) if name.endswith(".prompt"))
    return {stem.partition(".")[0]: os.path.join(run.stacks, stem) for stem in stems}


def clear(run: RunDir, source: str) -> None:
    """Removes what a rank of an earlier attempt left."""
    for name in names_in(run.stacks):
        if name.startswith(f"{source}.") and name.endswith((".prompt", ".command", ".reply")):
            with contextlib.suppress(OSError):
                os.remove(os.path.join(run.stacks, name))

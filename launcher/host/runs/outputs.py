"""The folder in the workdir that is one run's, or one trial's, alone. Ranks find it in DDPCTL_OUT."""

from __future__ import annotations

import contextlib
import os

from launcher.contract.plan import OUTPUTS, Plan


def folder_of(plan: Plan) -> str:
    trial = () if plan.run.trial is None else (str(plan.run.trial),)
    return os.path.join(plan.host.origin or plan.host.workdir, OUTPUTS, plan.run.run, *trial)


def create(folder: str) -> None:
    """Makes the folder, where the workdir can be written, and keeps it out of git and of syncs."""
    for _ in range(3):  # another run may remove an empty parent meanwhile
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            with open(os.path.join(_top(folder), ".gitignore"), "w") as ignored:
                ignored.write("*\n")
            return


def remove_if_empty(folder: str) -> None:
    top = _top(folder)
    with contextlib.suppress(OSError):
        while folder != top:
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(folder)
            folder = os.path.dirname(folder)
        if os.listdir(top) == [".gitignore"]:
            os.remove(os.path.join(top, ".gitignore"))
            os.rmdir(top)


def _top(folder: str) -> str:
    return "".join(folder.rpartition(OUTPUTS)[:2])

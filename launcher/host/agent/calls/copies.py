"""A queued run's own copy of the code."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from launcher.host.agent.session import Session
from launcher.host.runs import borrowing


class Linked(NamedTuple):
    origin: str  # the workdir's absolute path
    failed: tuple[str, ...] = ()


def link(session: Session, workdir: str, copy: str, linked: bool, skip: Sequence[str]) -> Linked:
    """Makes or removes the copy's links to the rest of the workdir."""
    origin = session.folder(workdir)
    os.makedirs(session.folder(copy), exist_ok=True)
    with open(os.path.join(origin, ".ddpctl", ".gitignore"), "w") as ignored:
        ignored.write("*\n")
    if linked:
        return Linked(origin, tuple(borrowing.link(origin, session.folder(copy), skip)))
    borrowing.unlink(origin, session.folder(copy))
    return Linked(origin)

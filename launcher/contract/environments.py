"""Getting a host's Python environment ready for a job."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, Optional

SetupKind = Literal["install", "setup"]


class Recipe(NamedTuple):
    """How to prepare a host. A venv comes from a requirements `file` or from `packages`. `setup` runs after it."""

    workdir: str
    env: dict[str, str]
    launch: str  # the same for all hosts of one launch, so that those on one file system do each step once
    python: Optional[str] = None  # the user's, which a venv is then made from
    preferred: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    file: Optional[str] = None
    digest: Optional[str] = None  # of `file`, where the host's copy is not the one that a launch would use
    packages: tuple[str, ...] = ()  # as pip takes them; a Python that has them all already is used as it is
    setup: tuple[str, ...] = ()
    gpus: Optional[tuple[str, ...]] = None  # numbers or UUIDs of those that `packages` must work on; None for all
    activate: Optional[str] = None
    prefix: tuple[str, ...] = ()


class Environment(NamedTuple):
    python: Optional[str] = None  # takes the place of the host's own
    pending: bool = False  # a launch has yet to build it, or to run `setup` for the first time
    earlier: Optional[str] = None  # while it is pending: the Python of the last venv that was built


class SetupLine(NamedTuple):
    """A line of output from an installer or from `setup`."""

    kind: SetupKind
    line: str


Pythons = Mapping[str, Environment]  # by host

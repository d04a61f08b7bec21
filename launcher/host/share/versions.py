"""Versions of shared files, as hosts list them for each other."""

from typing import NamedTuple, Optional

DELETED = -1


class Version(NamedTuple):
    writer: str  # a random name for one host's disk
    time: float  # by the hub's clock
    size: int  # or DELETED
    replaces: dict[str, float]  # for each writer, the time of its last version that this one descends from
    modified: int = 0  # the file's own time, which copies keep
    sample: str = ""  # a hash of its first and last bytes
    mode: int = 0o644
    link: Optional[str] = None
    whole: Optional[bool] = None  # None if there is no way to tell
    needs: tuple[str, ...] = ()  # files that are written with it
    # A version is pending until some host has held the whole save that it belongs to. This then names that save.
    save: str = ""
    earlier_save: str = ""  # that of the last version before it that had one

    @property
    def id(self) -> str:
        return f"{self.writer} {self.time!r}"

    @property
    def exists(self) -> bool:
        return self.size != DELETED

    @property
    def content(self) -> tuple[int, int, str, Optional[str]]:
        return self.size, self.modified, self.sample, self.link

    def follows(self, other: "Version") -> bool:
        """Whether it was written over the other, or over a later one."""
        return self.replaces.get(other.writer, float("-inf")) >= other.time


class Rejection(NamedTuple):
    """A version from a save that was cut short."""

    name: str
    id: str
    reason: str


class Listing(NamedTuple):
    versions: dict[str, Version]
    busy: tuple[str, ...] = ()  # files that are changing, and so are not among the versions
    rejected: tuple[Rejection, ...] = ()
    round: str = ""  # the last one for which it has looked at every file

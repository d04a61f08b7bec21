"""What a verb reports while it works. A listener may be called from any thread."""

from typing import Callable, Literal, NamedTuple, Optional, Union

from launcher.contract.errors import Finding
from launcher.contract.sources import rank_of


class Lines(NamedTuple):
    """Whole lines from one process. `text` ends with a newline."""

    host: str
    source: str  # a rank's number, or a name such as "ddpctl" or "torchrun"
    text: str
    time: float = 0.0
    redrawn: bool = False  # it is one state of a line that the process redraws, such as a progress bar

    @property
    def rank(self) -> Optional[int]:
        return rank_of(self.source)


class Note(NamedTuple):
    """A step or a decision, in ddpctl's own words."""

    text: str


class Progress(NamedTuple):
    """How far a task is. It is finished when `done` reaches `total`."""

    task: str
    done: int
    total: Optional[int]
    unit: Literal["bytes", "steps"] = "bytes"
    detail: str = ""


Event = Union[Lines, Note, Progress, Finding]
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """Drops the event, for a caller that wants only the result."""

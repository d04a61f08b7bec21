"""What a verb reports while it works. A listener may be called from any thread."""

from typing import Callable, NamedTuple, Optional, Union

from launcher.contract.errors import Finding


class Lines(NamedTuple):
    """Whole lines from one process. `text` ends with a newline."""

    host: str
    source: str  # a rank's number, or a name such as "ddpctl" or "torchrun"
    text: str
    time: float = 0.0

    @property
    def rank(self) -> Optional[int]:
        return int(self.source) if self.source.isdigit() else None


class Note(NamedTuple):
    """A step or a decision, in ddpctl's own words."""

    text: str


class Progress(NamedTuple):
    """A task is finished when `done` reaches `total`."""

    task: str
    done: int
    total: Optional[int]
    unit: str = "bytes"  # or "steps"
    detail: str = ""


Event = Union[Lines, Note, Progress, Finding]
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a caller that wants only the result."""

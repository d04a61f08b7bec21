"""One host dialling another's agent, to prove a path."""

from typing import Literal, NamedTuple, Optional

# "ok", the step that failed, or "pending" if the caller did not wait for the result.
Outcome = Literal["ok", "resolve", "connect", "answer", "transfer", "pending"]


class Dial(NamedTuple):
    host: str
    address: str
    port: int
    token: str  # the answer must be this, or some other machine holds the address
    size: int = 16384  # bytes to send and get back: by default, enough for full-sized packets
    seconds: float = 0.25  # when to stop sending more, even short of `size`


class Reach(NamedTuple):
    dial: Dial
    outcome: Outcome
    error: Optional[str] = None
    errno: Optional[int] = None
    address: Optional[str] = None  # literal, where the dial gave a name
    source: Optional[str] = None  # the dialler's own address on this path
    arrived: Optional[str] = None  # the other host's own address on this path
    round_trip: Optional[float] = None
    bytes_per_second: Optional[float] = None

    @property
    def ok(self) -> bool:
        return self.outcome == "ok"

"""The controller's end of one host's agent."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast, get_args

from launcher.contract.errors import MOVE_STATE, Finding, Refused, Unreachable
from launcher.contract.facts import Identity
from launcher.contract.framing import Frame, FrameReader, FramingError, pack
from launcher.contract.records import decoder
from launcher.host.agent.session import Session
from launcher.remote import bundle
from launcher.remote.bootstrap import MARKER, BootWord
from launcher.remote.channel import Channel

if TYPE_CHECKING:
    from launcher.remote.calllog import CallLog

log = logging.getLogger(__name__)

SILENCE = 7.0  # an agent beats every second
LOGIN_SILENCE = 30.0  # start-up files can be slow
WRITE_SILENCE = 30.0
RUN_PYTHON = "mend the host's python3, or set `python` to one that works"
_SLICE = 2**18

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
HostFunction = Callable[..., object]  # one of `launcher.host.agent.calls`


class Agent:
    """Makes calls, which are answered in order. `secrets` are values to hide in the debug log.

    Errors name the host: `Refused` for what it says, and `Unreachable` if it goes away.
    """

    def __init__(self, name: str, channel: Channel, secrets: Sequence[str] = ()) -> None:
        self.name = name
        self._secrets = secrets
        self.closed = False
        self.stall = 0.0  # seconds of silence that both ends are to outlast, if that is more than they usually do
        self.noise = b""  # what the login printed before the marker
        self._channel = channel
        self._frames = FrameReader(self._read)
        self._deadline: float | None = None
        self._timeout = LOGIN_SILENCE
        self._timed_out = self._booted = False
        self._identity: Identity | None = None
        self._calling = threading.RLock()
        self._writing = threading.Lock()

    def boot(self, script: bytes) -> BootWord | None:
        """Send the bootstrap script, and return the marker's word: None if the command ended without one."""
        seen = b""
        self._deadline = time.monotonic() + WRITE_SILENCE
        # A command that has ended takes no script, but what it printed is still to be read.
        with contextlib.suppress(OSError), self._writing:
            self._channel.write(script)
        while MARKER not in seen or b"\n" not in seen.partition(MARKER)[2]:
            data = self._read()
            if not data:
                self.noise = seen
                if self._timed_out:
                    raise self._gone(
                        "the login hangs", "look for a start-up file that waits, or that starts another shell"
                    )
                log.debug("%s: the command ended before the bootstrap answered", self.name)
                return None
            seen = seen[-8192:] + data
        self.noise, _, rest = seen.partition(MARKER)
        line, _, rest = rest.partition(b"\n")
        self._frames = FrameReader(self._read, rest)
        word = cast(BootWord, line.strip().decode("ascii", "replace"))
        log.debug("%s: the bootstrap says %r, after %d bytes of other output", self.name, word, len(self.noise.strip()))
        if word == "need":
            self._write(len(bundle.archive()).to_bytes(8, "big") + bundle.archive())
        self._booted = word in ("need", "have")
        return word

    @property
    def identity(self) -> Identity:
        """Waits for the agent's first message. `boot` does not, so the first call travels while the agent starts."""
        if self._identity is None:
            with self._calling:
                while self._identity is None:
                    self._next_frame()
        return self._identity

    def call(self, function: Callable[Concatenate[Session, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs a function of `launcher.host.agent.calls` on the host, and returns its result."""
        return cast(R, self._call(function, _by_name(function, args, kwargs), lambda item: None))

    def stream(
        self,
        function: Callable[Concatenate[Session, Callable[[Item], None], P], R],
        on_item: Callable[[Item], None],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Runs a function that emits items, and passes each to `on_item` as it arrives."""
        return cast(R, self._call(function, _by_name(function, args, kwargs), on_item))

    def send(self, function: Callable[Concatenate[Session, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Starts a call and does not wait. A `pipeline` or a `subscribe` must read the answer."""
        self._request(function, _by_name(function, args, kwargs))

    def subscribe(self, function: Callable[[Session, Callable[[Item], None]], None]) -> Iterator[Item]:
        """Calls a function that goes on emitting after it returns. From then on, only `send` may be used.

        The iterator drops the answers to those calls, and ends by raising the first error.
        """
        self._request(function, {})
        frames = iter(self._receive, None)
        return (self._decode(_item_type(function), frame, "item") for frame in frames if "item" in frame.head)

    @contextlib.contextmanager
    def pipeline(self, depth: int = 16) -> Iterator["Pipeline"]:
        """Lets up to `depth` calls be under way at once, and waits for all of them at the end."""
        pipeline = Pipeline(self, self._receive, depth)
        with self._calling:
            try:
                yield pipeline
                pipeline.drain()
            finally:
                if pipeline.unanswered:
                    self.close()  # later calls would get these answers

    def ping(self) -> None:
        """Renew the agent's lease, unless something is being sent anyway."""
        if self._booted and not self.closed and self._writing.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):
                    self._channel.write(pack({}))
            finally:
                self._writing.release()

    def expire(self, now: float) -> None:
        deadline = self._deadline
        if deadline and now > deadline:
            self._timed_out = True
            self.close()

    def extend_deadline(self, seconds: float) -> None:
        """Gives the host more time, after the controller itself was suspended for this long."""
        deadline = self._deadline
        if deadline:
            self._deadline = deadline + seconds

    def error_text(self) -> str:
        lines = self._channel.error_text().strip().splitlines()
        return lines[-1].strip() if lines else ""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            log.debug("%s: closing the connection", self.name)
            self._channel.close()

    @cached_property
    def _call_log(self) -> "CallLog":
        from launcher.remote.calllog import CallLog

        return CallLog(self.name, self._secrets)

    def _log_failure(self, message: str) -> None:
        if log.isEnabledFor(logging.DEBUG):
            self._call_log.error(message)

    def _call(self, function: HostFunction, arguments: dict[str, object], on_item: Callable[[Any], None]) -> object:
        with self._calling:
            self._request(function, arguments)
            while "item" in (frame := self._receive()).head:
                try:
                    on_item(self._decode(_item_type(function), frame, "item"))
                except BaseException:
                    self.close()  # later calls would get the rest of this one
                    raise
            result = self._decode(function.__annotations__["return"], frame, "result")
            if log.isEnabledFor(logging.DEBUG):
                self._call_log.result(result)
            return result

    def _request(self, function: HostFunction, arguments: dict[str, object]) -> None:
        if log.isEnabledFor(logging.DEBUG):
            self._call_log.request(_name(function), arguments)
        self._write(pack({"call": _name(function), "args": arguments, "stall": self.stall}))

    def _receive(self) -> Frame:
        """Returns the next item or result, skipping heartbeats. Raises the host's error, if that comes instead."""
        while not (frame := self._next_frame()).head.keys() & {"item", "result", "findings"}:
            pass
        if "findings" in frame.head:
            findings = self._decode(list[Finding], frame, "findings")
            refusal = Refused(*(finding._replace(hosts=(self.name,)) for finding in findings))
            refusal.add_note(frame.head.get("traceback", ""))
            self._log_failure("; ".join(finding.message for finding in findings))
            raise refusal
        return frame

    def _next_frame(self) -> Frame:
        try:
            frame = self._frames.next()
        except FramingError as error:
            raise self._gone(f"the connection carried {error}", "keep start-up files from printing later on") from None
        except BaseException:
            self.close()
            raise
        if frame is None:
            raise self._gone()
        if "identity" in frame.head:
            self._identity, self._timeout = self._decode(Identity, frame, "identity"), SILENCE
            log.debug("%s: the agent is ready: %s", self.name, self._identity)
        return frame

    def _decode(self, kind: type[R], frame: Frame, key: str) -> R:
        try:
            return cast(R, decoder(cast(Any, kind))(frame.head.get(key), frame.blob))
        except ValueError as error:
            message = f"its agent's answer cannot be read: {error}"
            raise self._gone(message, "report this, with --verbose's output") from None

    def _read(self) -> bytes:
        self._deadline = time.monotonic() + max(self._timeout, self.stall)
        try:
            return b"" if self.closed else self._channel.read()
        finally:
            self._deadline = None

    def _write(self, data: bytes) -> None:
        try:
            self._deadline = time.monotonic() + max(WRITE_SILENCE, self.stall)
            with self._writing:
                for start in range(0, len(data), _SLICE):
                    self._deadline = time.monotonic() + max(WRITE_SILENCE, self.stall)
                    self._channel.write(data[start : start + _SLICE])
        except OSError:
            raise self._gone() from None
        except BaseException:
            self.close()
            raise
        finally:
            self._deadline = None

    def _gone(self, message: str | None = None, remedy: str | None = None) -> Unreachable:
        said = "" if self._timed_out else self.error_text()
        self.close()
        if message is None and self._identity is None and said:
            message = f"ddpctl's agent did not start: {said}"
            is_about_disk = said.startswith("cannot set up") or "[Errno" in said
            remedy = f"the home folder must be writable and not full; or {MOVE_STATE}" if is_about_disk else RUN_PYTHON
        elif message is None:
            message = "it stopped answering" if self._timed_out else f"the connection was lost{said and f' ({said})'}"
        self._log_failure(message)
        return Unreachable(Finding(message, remedy or "check that the host is up and on the network", (self.name,)))


class Pipeline:
    """Calls that do not wait for each other. An error is raised by a later `send`, or at the end."""

    def __init__(self, agent: Agent, receive: Callable[[], object], depth: int) -> None:
        self._agent, self._receive, self._depth = agent, receive, depth
        self.unanswered = 0

    def send(self, function: Callable[Concatenate[Session, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        self.drain(leaving=self._depth - 1)
        self._agent.send(function, *args, **kwargs)
        self.unanswered += 1

    def drain(self, leaving: int = 0) -> None:
        while self.unanswered > leaving:
            self.unanswered -= 1
            self._receive()


def _name(function: HostFunction) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def _by_name(function: HostFunction, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
    names = [name for name in function.__annotations__ if name not in ("session", "emit", "return")]
    return dict(zip(names[: len(args)], args, strict=True), **kwargs)


def _item_type(function: HostFunction) -> Any:
    (item,), _ = get_args(function.__annotations__["emit"])
    return item

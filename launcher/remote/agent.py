"""The controller's end of one host's agent."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from launcher.contract.errors import Finding, Refused, Unreachable
from launcher.contract.facts import Identity
from launcher.contract.framing import Frame, FrameReader, FramingError
from launcher.contract.records import from_data, to_data
from launcher.remote import bundle
from launcher.remote.bootstrap import MARKER
from launcher.remote.channel import Channel

SILENCE = 7.0  # an agent beats every second
LOGIN_SILENCE = 30.0  # start-up files can be slow
WRITE_SILENCE = 30.0
_SLICE = 2**18

OnItem = Callable[[Any, bytes], None]


class Agent:
    """Calls are answered in order. Errors name the host: `Refused` for what it says, `Unreachable` if it goes away."""

    identity: Identity

    def __init__(self, name: str, channel: Channel) -> None:
        self.name = name
        self.closed = False
        self.noise = b""  # what the login printed before the marker
        self._channel = channel
        self._frames = FrameReader(self._read)
        self._deadline: float | None = None
        self._patience = LOGIN_SILENCE
        self._timed_out = self._ready = False
        self._calling = threading.RLock()
        self._writing = threading.Lock()

    def boot(self, script: bytes) -> str:
        """Send the bootstrap script, and return the marker's word: "" if the command ended without one."""
        seen = b""
        with contextlib.suppress(Unreachable):
            self._write(script)
        while MARKER not in seen or b"\n" not in seen.partition(MARKER)[2]:
            data = self._read()
            if not data:
                self.noise = seen
                if self._timed_out:
                    raise self._gone(
                        "the login hangs", "look for a start-up file that waits, or that starts another shell"
                    )
                return ""
            seen = seen[-8192:] + data
        self.noise, _, rest = seen.partition(MARKER)
        word, _, rest = rest.partition(b"\n")
        self._frames = FrameReader(self._read, rest)
        if word.strip() == b"need":
            self._write(len(bundle.archive()).to_bytes(8, "big") + bundle.archive())
        if word.strip() in (b"need", b"have"):
            self.identity = from_data(Identity, self.receive().head["result"])
            self._patience, self._ready = SILENCE, True
        return word.strip().decode("ascii", "replace")

    def call(self, name: str, /, *, blob: bytes = b"", on_item: OnItem | None = None, **args: Any) -> Any:
        """Run `launcher.host.calls.<name>` on the host, and return its result as JSON data."""
        return self.fetch(name, blob=blob, on_item=on_item, **args)[0]

    def fetch(
        self, name: str, /, *, blob: bytes = b"", on_item: OnItem | None = None, **args: Any
    ) -> tuple[Any, bytes]:
        """As `call`, with the raw bytes of a `Reply`."""
        with self._calling:
            self.send(name, blob=blob, **args)
            frame = self.receive(on_item)
            return frame.head["result"], frame.blob

    @contextlib.contextmanager
    def pipeline(self, depth: int = 16) -> Iterator[Callable[..., None]]:
        """Gives a function like `call` that does not wait for the answer, which is dropped unless it is an error."""
        unanswered = 0

        def post(name: str, /, **args: Any) -> None:
            nonlocal unanswered
            if unanswered >= depth:
                unanswered -= 1
                self.receive()
            self.send(name, **args)
            unanswered += 1

        with self._calling:
            try:
                yield post
                while unanswered:
                    unanswered -= 1
                    self.receive()
            finally:
                if unanswered:
                    self.close()  # later calls would get these answers

    def send(self, name: str, /, *, blob: bytes = b"", **args: Any) -> None:
        self._write(Frame({"call": name, "args": to_data(args)}, blob).encode())

    def receive(self, on_item: OnItem | None = None) -> Frame:
        try:
            while (frame := self._frames.next()) and "result" not in frame.head and "findings" not in frame.head:
                if on_item and "item" in frame.head:
                    on_item(frame.head["item"], frame.blob)
        except FramingError as error:
            raise self._gone(f"the connection carried {error}", "keep start-up files from printing later on") from None
        except BaseException:
            self.close()
            raise
        if frame is None:
            raise self._gone()
        if "findings" in frame.head:
            refusal = Refused(*(from_data(Finding, f)._replace(hosts=(self.name,)) for f in frame.head["findings"]))
            refusal.add_note(frame.head.get("traceback", ""))
            raise refusal
        return frame

    def ping(self) -> None:
        """Renew the agent's lease, unless something is being sent anyway."""
        if self._ready and not self.closed and self._writing.acquire(blocking=False):
            try:
                with contextlib.suppress(OSError):
                    self._channel.write(Frame({}).encode())
            finally:
                self._writing.release()

    def expire(self, now: float) -> None:
        deadline = self._deadline
        if deadline and now > deadline:
            self._timed_out = True
            self.close()

    def excuse(self, seconds: float) -> None:
        """The controller itself stood still for this long."""
        deadline = self._deadline
        if deadline:
            self._deadline = deadline + seconds

    def error_text(self) -> str:
        lines = self._channel.error_text().strip().splitlines()
        return lines[-1].strip() if lines else ""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._channel.close()

    def _read(self) -> bytes:
        self._deadline = time.monotonic() + self._patience
        try:
            return b"" if self.closed else self._channel.read()
        finally:
            self._deadline = None

    def _write(self, data: bytes) -> None:
        try:
            self._deadline = time.monotonic() + WRITE_SILENCE
            with self._writing:
                for start in range(0, len(data), _SLICE):
                    self._deadline = time.monotonic() + WRITE_SILENCE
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
        if message is None and not self._ready and said:
            message, remedy = f"ddpctl's agent did not start: {said}", "the home folder must be writable and not full"
        elif message is None:
            message = "it stopped answering" if self._timed_out else f"the connection was lost{said and f' ({said})'}"
        return Unreachable(Finding(message, remedy or "check that the host is up and on the network", (self.name,)))

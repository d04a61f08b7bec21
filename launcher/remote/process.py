"""A channel to a child process: the shell of a `local` host, or the system's ssh."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

READ_SIZE = 1 << 18
KILL_AFTER = 1.0  # seconds after SIGTERM


class _SocketPair:
    """Both directions on one descriptor, so that 200 hosts fit in the 256 that macOS allows."""

    def __init__(self, argv: Sequence[str], **options: Any) -> None:
        self._socket, theirs = socket.socketpair()
        try:
            for end in (self._socket, theirs):
                end.setblocking(True)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, READ_SIZE)  # macOS starts at 8 kB
            self.child = subprocess.Popen(argv, stdin=theirs.fileno(), stdout=theirs.fileno(), **options)
        except BaseException:
            self._socket.close()
            raise
        finally:
            theirs.close()

    def read(self) -> bytes:
        return self._socket.recv(READ_SIZE)

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        self._socket.close()


class _Pipes:
    """For Windows, where a socket cannot be a child's stdin."""

    def __init__(self, argv: Sequence[str], **options: Any) -> None:
        self.child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)
        assert self.child.stdin and self.child.stdout
        self._stdin, self._stdout = self.child.stdin, self.child.stdout

    def read(self) -> bytes:
        return bytes(self._stdout.read(READ_SIZE))

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._stdin.write(rest) :]

    # Windows makes a close wait for any read or write that is blocked on the same pipe.
    def hang_up(self) -> None:
        threading.Thread(target=self._stdin.close, daemon=True).start()

    def release(self) -> None:
        threading.Thread(target=self._stdout.close, daemon=True).start()


class ProcessChannel:
    """The child gets a session of its own, so Ctrl-C reaches only us. Raises OSError if it cannot start.

    After `close` the child has `grace` seconds to end by itself.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        grace: float = 1.0,
        pipes: bool = sys.platform == "win32",
    ) -> None:
        self._grace = grace
        self._closed = False
        self._closing = threading.Lock()
        self._last_errors = b""
        # A file that is opened only to be read costs no descriptor and no thread, and never blocks the child.
        errors, self._errors_path = tempfile.mkstemp(prefix="ddpctl-", suffix=".stderr")
        self._remove_errors = weakref.finalize(self, _remove, self._errors_path)
        try:
            self._link = (_Pipes if pipes else _SocketPair)(
                argv,
                env=env,
                stderr=errors,
                start_new_session=sys.platform != "win32",
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        finally:
            os.close(errors)

    @property
    def exit_code(self) -> int | None:
        return self._link.child.poll()

    def read(self) -> bytes:
        try:
            return b"" if self._closed else self._link.read()
        except (OSError, ValueError):
            return b""

    def write(self, data: bytes) -> None:
        try:
            if self._closed:
                raise BrokenPipeError("the channel is closed")
            self._link.write(data)
        except ValueError as error:
            raise BrokenPipeError("the channel is closed") from error

    def error_text(self, limit: int = 8192) -> str:
        return self._errors(limit).decode(errors="replace")

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._link.hang_up()
            if not self._ends_within(self._grace):
                self._end(force=False)
                if not self._ends_within(KILL_AFTER):
                    self._end(force=True)
                    self._ends_within(KILL_AFTER)
            self._link.release()
            self._last_errors = self._errors(1 << 15)
            self._remove_errors()

    def _errors(self, limit: int, *, last: bool = True) -> bytes:
        try:
            with open(self._errors_path, "rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - limit) if last else 0)
                return file.read(limit)
        except OSError:
            return self._last_errors[-limit:]

    def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._link.child.wait(seconds)
        return self.exit_code is not None

    def _end(self, force: bool) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._link.child.kill()
            else:
                # The group holds helpers such as a ProxyCommand. What has detached on purpose is not in it.
                os.killpg(self._link.child.pid, signal.SIGKILL if force else signal.SIGTERM)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)

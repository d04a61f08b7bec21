"""A two-way byte stream to one command on one host."""

from typing import Protocol


class Channel(Protocol):
    """Reads and writes block without a limit; `close`, from any thread, ends them at once."""

    def read(self) -> bytes:
        """Returns the next bytes of the command's stdout, or b"" once it or the connection has ended."""

    def write(self, data: bytes) -> None:
        """Send all of `data` to the command's stdin, or raise OSError."""

    def error_text(self) -> str:
        """Returns the end of the command's stderr so far."""

    def close(self) -> None: ...

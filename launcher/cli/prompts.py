"""Questions for the person at the terminal. They bypass stdin and stdout, which may be pipes."""

import atexit
import contextlib
import getpass
import os
import sys
from collections.abc import Iterator

from launcher.contract.prompter import Prompter

_KEYBOARD, _SCREEN = ("CONIN$", "CONOUT$") if sys.platform == "win32" else ("/dev/tty", "/dev/tty")


class _Terminal:
    def secret(self, question: str) -> str:
        with _echo_restored_at_exit():
            try:
                return getpass.getpass(f"{_printable(question).rstrip()} ")
            except EOFError:
                self.tell("")
                return ""

    def confirm(self, question: str) -> bool:
        _show(f"{question} [yes/no] ")
        with open(_KEYBOARD, errors="replace") as keyboard:
            while (reply := keyboard.readline().strip().lower()) not in ("yes", "y", "no", "n", ""):
                _show("Type yes or no: ")
        return reply.startswith("y")

    def tell(self, text: str) -> None:
        _show(f"{text}\n")


def terminal_prompter() -> Prompter | None:
    """Return the terminal's prompter, or None if no one can answer: under cron or CI, or in a background job."""
    if not (os.isatty(0) or os.isatty(2)):
        return None
    try:
        with open(_KEYBOARD, "rb", buffering=0) as keyboard:
            if sys.platform != "win32" and os.tcgetpgrp(keyboard.fileno()) != os.getpgrp():
                return None
    except OSError:
        return None
    return _Terminal()


def _printable(text: str) -> str:
    """Replace control characters, because a server writes some of the questions."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text.replace("\r\n", "\n"))


def _show(text: str) -> None:
    with open(_SCREEN, "w", errors="replace") as screen:
        screen.write(_printable(text))


@contextlib.contextmanager
def _echo_restored_at_exit() -> Iterator[None]:
    """Restore the echo at exit. Ctrl-C ends only the main thread, so getpass in another one never restores it."""
    if sys.platform == "win32":
        yield
        return
    import termios

    with open(_KEYBOARD, "rb", buffering=0) as keyboard:
        modes = termios.tcgetattr(keyboard)

        def restore() -> None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(keyboard, termios.TCSANOW, modes)

        atexit.register(restore)
        try:
            yield
        finally:
            atexit.unregister(restore)

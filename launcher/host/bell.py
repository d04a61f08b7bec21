"""Waking the thread through which a rank's hook answers, on Linux and macOS."""

import os


def ring(prefix: str) -> bool:
    """False if the hook that was given `prefix` does not listen."""
    try:
        with open(os.open(prefix + ".bell", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "wb", buffering=0) as bell:
            return bool(bell.write(b"?"))
    except OSError:
        return False

"""The only code that differs between operating systems."""

import sys

from launcher.host.system.base import TAG, System

__all__ = ["TAG", "System", "current"]


def current() -> System:
    """Returns this machine's system. Keep it: it remembers what it spawned, and whether it is a supervisor."""
    platform: str = sys.platform  # in a variable, so that mypy checks every branch
    if platform == "win32":
        from launcher.host.system.windows.system import Windows

        return Windows()
    if platform == "darwin":
        from launcher.host.system.darwin.system import Darwin

        return Darwin()
    from launcher.host.system.linux.system import Linux

    return Linux()

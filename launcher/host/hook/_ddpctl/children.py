"""Says so when a process ends with an exception after one of its children was killed, which the exception may not."""

from __future__ import annotations

import atexit
import sys

SIGKILL = 9


def install() -> None:
    atexit.register(_report)  # it runs after multiprocessing's own handler, which collects the children


def _report() -> None:
    modules = [sys.modules.get(name) for name in ("subprocess", "multiprocessing.popen_fork")]
    kinds = tuple(module.Popen for module in modules if module and isinstance(module.Popen, type))
    if not hasattr(sys, "last_value") or not kinds:
        return
    import gc

    for child in gc.get_objects():
        # Not isinstance, which would wake up lazy modules and proxies.
        if issubclass(type(child), kinds) and getattr(child, "pid", None) and child.poll() == -SIGKILL:
            print(f"ddpctl: pid {child.pid}, which this process started, was killed by SIGKILL", file=sys.stderr)
            return

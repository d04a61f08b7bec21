"""Finds the processes that a test has left behind, here or on lab hosts.

A process is ours if it descends from this one, as all on a lab host do, or has detached but carries our variable.
"""

import os
import time

from tests.support import processes
from tests.support.lab import is_machinery

OWNER_VARIABLE = "TEST_OWNER"  # without the product's prefix, so that nothing takes it for a setting


class LeakCheck:
    def __init__(self):
        self._before = processes.pids()
        self._mark = f"{OWNER_VARIABLE}={os.environ[OWNER_VARIABLE]}"

    def leaked(self, timeout=10.0):
        """What was started since this check was made, and does not end within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            new = filter(None, map(processes.find, processes.pids() - self._before))
            found = [process for process in new if self._is_leak(process)]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.05)

    def _is_leak(self, process):
        if is_machinery(process) or "multiprocessing.resource_tracker" in process.command:
            return False
        marked = process.has_variable(self._mark)
        in_older_rig = False
        while process := processes.find(process.parent):
            if process.pid == os.getpid():
                return not in_older_rig
            if process.pid not in self._before:
                marked = marked or process.has_variable(self._mark)
            elif not is_machinery(process):
                # The children of a server that a module-scoped fixture started are that fixture's business.
                if process.has_variable(self._mark):
                    return False
                in_older_rig = True
        return marked

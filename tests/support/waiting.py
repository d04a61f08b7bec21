"""Waiting for a condition, so that no test depends on the machine's speed."""

import time


def wait_until(condition, what="the condition", timeout=60.0, interval=0.05):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}; last saw {value!r}")
        time.sleep(interval)
    return value

"""Which processes belong to a run, given a table of all processes."""

from __future__ import annotations

from collections.abc import Iterable

from launcher.contract.facts import Process


def with_descendants(
    founders: Iterable[Process], parents: dict[Process, int], tags: dict[Process, str]
) -> dict[Process, str]:
    """Returns the live `founders` and all below them, each with its own tag, else its nearest ancestor's, else ""."""
    children: dict[int, list[Process]] = {}
    for process, parent in parents.items():
        children.setdefault(parent, []).append(process)
    found: dict[Process, str] = {}
    waiting = [(process, "") for process in founders if process in parents]
    while waiting:
        process, inherited = waiting.pop()
        tag = tags.get(process) or inherited
        # A founder below another founder is met twice, and only the walk from above knows its tag.
        if process not in found or (tag and not found[process]):
            found[process] = tag
            waiting.extend((child, tag) for child in children.get(process.pid, ()))
    return found

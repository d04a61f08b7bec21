"""Staying with a run until it is up or has ended."""

import time
from collections.abc import Iterator
from typing import Protocol

from launcher.config.model import Host
from launcher.contract.errors import Finding
from launcher.contract.events import Lines
from launcher.contract.history import View
from launcher.contract.status import RunStatus
from launcher.diagnose.summary import is_up, summarise
from launcher.ops.outcomes import split
from launcher.ops.runs import elsewhere
from launcher.ops.runs.logs import Reader
from launcher.ops.runs.status import judge


class Returns(Protocol):
    def due(self) -> list[Host]:
        """List the hosts that have come back, and whose supervisors are to be started again."""

    def bring_back(self) -> None: ...


def watch(reader: Reader, *, until_up: bool, returns: Returns | None = None) -> RunStatus:
    context = reader.context
    next_look, told = 0.0, ""
    for lines in _follow(reader, returns):
        if lines:
            context.listener(lines)
        heard_from_all = len(reader.seen) == len(reader.hosts)
        if lines is None and heard_from_all and not until_up and (waits := _waits(reader)) != told:
            told = waits
            if waits:
                context.note(waits)
        if until_up and heard_from_all and time.monotonic() >= next_look:
            next_look = time.monotonic() + 0.002 * len(reader.hosts)
            status = summarise(context.job, reader.seen_now())
            forming = any(view.history.condition.forming for view in split(reader.seen).answers.values())
            if is_up(status) and not forming:
                return status
    for error in reader.errors():
        remedy = "when it is back, `ddpctl logs` has the rest"
        context.listener(Finding("its last lines could not be fetched", remedy, error.findings[0].hosts, "warning"))
    status = judge(context, {host.name: reader.seen.get(host.name) for host in reader.hosts})
    if not status.live:
        elsewhere.forget(context)
    return status


def _follow(reader: Reader, returns: Returns | None) -> Iterator[Lines | None]:
    while True:
        for lines in reader.follow():
            yield lines
            if lines is None and returns and returns.due():
                break
        if not (returns and returns.due()):
            return
        returns.bring_back()


def _waits(reader: Reader) -> str:
    """Say what the run waits for, while it is queued."""
    if not all(view.plan.queue for view in reader.seen.values() if isinstance(view, View)):
        return ""
    status = summarise(reader.context.job, reader.seen_now())
    return f"queued: {'; '.join(status.notes)}" if status.state == "queued" and status.notes else ""

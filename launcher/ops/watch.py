"""Staying with a job that has just been launched."""

import time

from launcher.contract.errors import Finding
from launcher.contract.status import RunStatus
from launcher.diagnose.summary import is_up, summarise
from launcher.ops.logs import Reader
from launcher.ops.status import judge


def watch(reader: Reader, *, until_up: bool) -> RunStatus:
    context = reader.context
    next_look = 0.0
    for lines in reader.follow():
        if lines:
            context.listener(lines)
        if until_up and time.monotonic() >= next_look and len(reader.seen) == len(reader.hosts):
            next_look = time.monotonic() + 0.002 * len(reader.hosts)
            status = summarise(context.job, reader.seen_now())
            if is_up(status):
                return status
    for error in reader.errors():
        remedy = "when it is back, `ddpctl logs` has the rest"
        context.listener(Finding("its last lines could not be fetched", remedy, error.findings[0].hosts, "warning"))
    return judge(context, {host.name: reader.seen.get(host.name) for host in reader.hosts})

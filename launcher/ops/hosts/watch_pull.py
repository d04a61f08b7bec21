"""Fetching results again and again, while the job runs."""

import time
from collections.abc import Iterator
from pathlib import Path

from launcher.contract.errors import DdpctlError, Finding, Unreachable
from launcher.contract.results import Pulled
from launcher.ops.context import Context
from launcher.ops.hosts.pull import pull
from launcher.ops.runs.status import judge, look


def watch_pull(context: Context, path: str, to: Path | None, every: float) -> Iterator[list[Pulled]]:
    """Yield each round that fetched something, and the last one, which follows the run's end."""
    warned: tuple[Finding, ...] = ()
    while _may_be_live(context):
        try:
            pulled, warned = pull(context, path, to), ()
        except DdpctlError as error:  # the job may not have written the path yet, or a host may be away
            if error.findings != warned:
                warned = error.findings
                context.warn([Finding(f"{f.message}; ddpctl keeps trying", None, f.hosts, "warning") for f in warned])
        else:
            if any(each.fetched for each in pulled):
                yield pulled
        time.sleep(every)
    yield pull(context, path, to)


def _may_be_live(context: Context) -> bool:
    try:
        return judge(context, look(context)).live
    except Unreachable:
        # A pod that has ended never answers again, while a laptop's network may come back.
        return context.config.kubernetes is None

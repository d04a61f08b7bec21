"""Choosing among a run's lines, whichever backend reads them."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from datetime import datetime

from launcher.config.values import Invalid, duration
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.events import Lines
from launcher.contract.queue import trial_source
from launcher.contract.status import RunStatus


def check_trial(trial: int, status: RunStatus) -> None:
    if not 0 <= trial < len(status.trials):
        remedy = f"choose from 0 to {len(status.trials) - 1}" if status.trials else "leave out --trial: it is no sweep"
        raise ConfigError(Finding(f"{status.job} has no trial {trial}", remedy))


def select(blocks: Iterable[Lines], grep: str | None, since: str | float | None, trial: int | None) -> Iterator[Lines]:
    try:
        pattern = None if grep is None else re.compile(grep)
    except re.error as error:
        remedy = "put a backslash before each of ( ) [ ] * + ? that is meant literally"
        raise ConfigError(Finding(f"--grep is not a regular expression: {error}", remedy)) from None
    earliest = _moment(since) if isinstance(since, str) else since

    def chosen() -> Iterator[Lines]:
        for block in blocks:
            is_other_trial = trial is not None and block.source.partition("-")[0] != trial_source(trial, "0")
            if is_other_trial or (earliest is not None and block.time < earliest):
                continue
            if pattern is None:
                yield block
            elif lines := [line for line in block.text[:-1].split("\n") if pattern.search(line)]:
                yield block._replace(text="\n".join(lines) + "\n")

    return chosen()


def _moment(text: str) -> float:
    with contextlib.suppress(Invalid):
        return time.time() - duration(0)(text)
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        remedy = "give an age such as 10m, or a time such as 2026-03-01T14:30"
        raise ConfigError(Finding(f"--since is neither an age nor a time: {text!r}", remedy)) from None

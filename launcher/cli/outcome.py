"""A run's result in words: the cause, and not its victims."""

from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from launcher.cli.terminal import BOLD, GREEN, RED, YELLOW, Terminal
from launcher.contract import wording
from launcher.contract.status import Cause, RunStatus, StackGroup

Line = tuple[str, str]  # text and style


def report(terminal: Terminal, status: RunStatus) -> int:
    """Print a run's outcome, and return the exit code for it."""
    if terminal.json:
        terminal.data(status)
    say(terminal, outcome(status, terminal.hint))
    return status.exit_code


def say(terminal: Terminal, lines: Iterator[Line], stream: TextIO | None = None) -> None:
    for text, style in lines:
        terminal.say(text, style, stream)


def outcome(status: RunStatus, hint: Callable[[str], str] = str) -> Iterator[Line]:
    after = f" after {wording.duration(status.duration)}" if status.duration is not None else ""
    restarts = f" and {wording.counted(status.attempt, 'restart')}" if status.attempt else ""
    if status.cause:
        yield f"{status.job} failed{after}{restarts}: {status.cause.headline or status.cause.summary}", RED
        yield from _cause(status, status.cause, hint)
    elif status.live and status.trials:
        trials = wording.counted(len(status.trials), "trial")
        see = hint("See `ddpctl status`; `ddpctl wait` blocks until its end")
        yield f"{status.job} is queued, with {trials}. {see}", GREEN
    elif status.state == "queued":
        yield hint(f"{status.job} is queued. See `ddpctl status` and `ddpctl top`; `ddpctl stop` takes it out"), YELLOW
        yield from ((f"  {note}", "") for note in status.notes)
    elif status.live:
        yield hint(f"{status.job} is up. See `ddpctl status` and `ddpctl logs -f`; `ddpctl stop` ends it"), GREEN
    elif status.state == "succeeded":
        yield f"{status.job} succeeded{after}{restarts}", GREEN
    else:
        yield f"{status.job} {'was stopped' if status.state == 'stopped' else status.state}{after}{restarts}", YELLOW


def stack_lines(groups: Sequence[StackGroup], most: int = 40) -> Iterator[Line]:
    for group in groups:
        yield f"{wording.ranks(group.ranks)} on {wording.some(group.hosts)}", BOLD
        frames = group.stack.splitlines()
        if len(frames) > most:
            yield "  ...", ""
        yield from ((f"  {frame}", "") for frame in frames[-most:])
        if group.remedy:
            yield f"  fix: {group.remedy}", ""


def _cause(status: RunStatus, cause: Cause, hint: Callable[[str], str]) -> Iterator[Line]:
    yield from ((f"  {frame}", "") for frame in cause.frames)
    if cause.headline and cause.summary not in cause.headline:
        yield f"  {cause.summary}", BOLD
    if cause.remedy:
        yield f"  fix: {hint(cause.remedy)}", ""
    others = [rank for rank in status.ranks if rank.rank != cause.rank and rank.rank not in cause.victims]
    failed = [rank.rank for rank in others if rank.state == "failed"]
    stopped = [rank.rank for rank in others if rank.state == "stopped"]
    parts = [
        failed and f"{wording.ranks(failed)} failed too",
        cause.victims and f"{wording.ranks(cause.victims)} then lost {_their(cause.victims)} connection to it",
        stopped and f"{wording.ranks(stopped)} {'was' if len(stopped) == 1 else 'were'} stopped",
    ]
    rest = "; ".join(part for part in parts if part)
    log = hint("ddpctl logs" if cause.rank is None else f"ddpctl logs --rank {cause.rank}")
    yield f"{rest}. Full log: {log}" if rest else f"Full log: {log}", ""


def _their(ranks: Sequence[int]) -> str:
    return "its" if len(ranks) == 1 else "their"

"""Results as tables."""

import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from launcher.cli.outcome import outcome, stack_lines
from launcher.cli.terminal import Terminal, is_terminal, plain
from launcher.contract import wording
from launcher.contract.plan import run_number
from launcher.contract.status import Cause, Checkup, RankStatus, RunStatus, TrialStatus

_STYLES = {
    **dict.fromkeys(("running", "succeeded", "ok"), "green"),
    **dict.fromkeys(("failed", "lost", "unreachable", "FAILED"), "red"),
    **dict.fromkeys(("queued", "starting", "restarting", "stopping", "stopped"), "yellow"),
}


def table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], *, wrap: bool = False) -> Table:
    """Build a table without its empty columns. On a narrow terminal only the last column shrinks."""
    cells = [[cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row] for row in rows]
    used = [index for index in range(len(headers)) if any(row[index] for row in cells)] or [0]
    result = Table(box=None, pad_edge=False, header_style="dim", expand=is_terminal(sys.stdout))
    for index in used:
        last = index == used[-1]
        result.add_column(headers[index], no_wrap=not (last and wrap), ratio=1 if last else None)
    for row in cells:
        result.add_row(*(row[index] for index in used))
    return result


def show(terminal: Terminal, drawing: Group | Table) -> None:
    console = terminal.console()
    with console.capture() as captured:
        console.print(drawing)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def state(word: str, detail: str = "") -> Text:
    return Text(word + detail, _STYLES.get(word, ""))


def status_screen(status: RunStatus, hint: Callable[[str], str]) -> Group:
    if status.state == "none":
        return Group(Text(f"{status.job} has not run on these hosts"))
    facts = [f"run {run_number(status.run)}" if status.run and status.run[:4].isdigit() else ""]
    facts += [wording.duration(status.duration) if status.duration is not None else ""]
    facts += [wording.counted(status.attempt, "restart") if status.attempt else ""]
    facts += [f"--gpus {status.gpus}" if status.gpus else "", _tally(status), _commit(status, "commit ")]
    facts += [f"master {status.master}" if status.master else ""]
    if status.live and status.api_healthy is not None:
        facts.append("API healthy" if status.api_healthy else "API not answering")
    parts: list[Text | Table] = [
        Text.assemble((status.job, "bold"), ": ", state(status.state), f" ({', '.join(filter(None, facts))})")
    ]
    if status.command:
        parts.append(Text(plain(shlex.join(status.command)), "dim"))
    if status.trials:
        names = ("trial", *status.trials[0].values, "state", "host", "took", "last line, or cause")
        parts.append(table(names, map(_trial_row, status.trials)))
    if status.ranks:
        headers = ("rank", "host", "state", "pid", "up", "cpu", "memory", "gpu", "ago", "last line")
        parts.append(table(headers, map(_rank_row, status.ranks)))
    with_ranks = {rank.host for rank in status.ranks}
    for host in status.hosts:
        if host.detail or (host.name not in with_ranks and not status.gpus):
            parts.append(
                Text.assemble(f"{host.name}: ", state(host.state), f": {plain(host.detail)}" if host.detail else "")
            )
    parts += [Text(plain(note), "yellow") for note in status.notes]
    if status.hang:
        parts.append(Text("no rank has written anything for longer than hang_after:", "yellow"))
    lines = [*stack_lines(status.hang, 6), *(outcome(status, hint) if status.cause else ())]
    return Group(*parts, *(Text.from_ansi(f"\x1b[{style}m{plain(text)}") for text, style in lines))


def runs_table(runs: Sequence[RunStatus]) -> Table:
    rows = (
        (
            str(run_number(run.run or "0")),
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started)),
            wording.duration(run.duration) if run.duration is not None else "",
            state(run.state),
            _commit(run),
            _cut(shlex.join(run.command)),
            _why(run.cause),
        )
        for run in runs
    )
    return table(("run", "started", "took", "state", "commit", "command", "cause"), rows)


def jobs_table(jobs: Sequence[RunStatus]) -> Table:
    rows = (
        (
            job.job,
            str(run_number(job.run or "0")),
            state(job.state),
            wording.duration(job.duration) if job.duration is not None else "",
            wording.host_list(host.name for host in job.hosts),
            _cut(shlex.join(job.command)),
            _tally(job) or _why(job.cause) or "; ".join(job.notes),
        )
        for job in jobs
    )
    return table(("job", "run", "state", "time", "hosts", "command", "detail"), rows)


def show_checkup(terminal: Terminal, checkup: Checkup) -> int:
    """Print the result of `test` or `doctor`, and return the exit code for it."""
    if terminal.json:
        terminal.data({"ok": checkup.ok, **checkup._asdict()})
    else:
        if checkup.measurements:
            rows = ((each.name, state("ok" if each.ok else "FAILED"), each.detail) for each in checkup.measurements)
            show(terminal, table(("check", "result", "detail"), rows, wrap=True))
        for finding in checkup.findings:
            terminal.finding(finding, sys.stdout)
    return 0 if checkup.ok else 1


def _commit(run: RunStatus, label: str = "") -> str:
    return f"{label}{run.commit[:7]}{'+changes' if run.dirty else ''}" if run.commit else ""


def _cut(text: str, most: int = 32) -> str:
    return text if len(text) <= most or not is_terminal(sys.stdout) else text[: most - 1] + "…"


def _tally(run: RunStatus) -> str:
    return ", ".join(f"{count} {word}" for word, count in Counter(trial.state for trial in run.trials).items())


def _trial_row(trial: TrialStatus) -> tuple[str | Text, ...]:
    return (
        str(trial.trial),
        *trial.values.values(),
        state(trial.state, f" ({trial.exit_code})" if trial.exit_code else ""),
        trial.host or "",
        "" if trial.duration is None else wording.duration(trial.duration),
        trial.cause.summary if trial.cause else trial.last_line or "",
    )


def _why(cause: Cause | None) -> str:
    if cause is None:
        return ""
    return cause.headline if cause.summary in cause.headline else f"{cause.headline}: {cause.summary}"


def _rank_row(rank: RankStatus) -> tuple[str | Text, ...]:
    ending = f" ({rank.signal or rank.exit_code})" if rank.state == "failed" and rank.exit_code is not None else ""
    gpu = [f"{rank.gpu_percent:.0f}%" if rank.gpu_percent is not None else ""]
    gpu += [wording.size(rank.gpu_memory_bytes) if rank.gpu_memory_bytes else ""]
    return (
        str(rank.rank),
        rank.host,
        state(rank.state, ending),
        str(rank.pid or ""),
        "" if rank.uptime is None else wording.duration(rank.uptime),
        "" if rank.cpu_percent is None else f"{rank.cpu_percent:.0f}%",
        wording.size(rank.memory_bytes) if rank.memory_bytes else "",
        " ".join(gpu).strip(),
        "" if rank.last_line_age is None else wording.duration(rank.last_line_age),
        rank.last_line or "",
    )

"""What `doctor` and `init` show."""

import os
from collections.abc import Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from launcher.cli.tables import show, show_checkup, state, table
from launcher.cli.terminal import DIM, Terminal
from launcher.contract import wording
from launcher.contract.results import HostsFile
from launcher.contract.status import Checkup

Row = dict[str, Any]
MAX_GRID_HOSTS = 8  # a wider grid of paths would not fit on a screen


def show_doctor(terminal: Terminal, checkup: Checkup) -> int:
    values = {each.name: each.value for each in checkup.measurements if isinstance(each.value, list)}
    if not terminal.json:
        for name, draw in (("hosts", _hosts), ("paths", _paths)):
            if values.get(name):
                show(terminal, draw(values[name]))
                print()
    return show_checkup(terminal, checkup)


def show_init(terminal: Terminal, written: HostsFile) -> None:
    if terminal.json:
        terminal.data({"ok": True, **written._asdict()})
        return
    if written.hosts:
        show(terminal, _hosts(written.hosts))
        print()
    print(written.text, end="", flush=True)
    terminal.say(f"\nwrote {os.path.relpath(written.path)}", DIM)
    terminal.say(f"next: `ddpctl doctor` checks the hosts, and `ddpctl run {written.script or 'SCRIPT'}` launches", DIM)


def _hosts(rows: Sequence[Row]) -> Table:
    """Draw the hosts. Those of one kind share a line, which shows the least memory and disk that any of them has."""
    alike: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        python = (row["python"]["version"] or "not built") if row["python"] else "none"
        kind = (
            f"{wording.SYSTEM_NAMES[row['system']]} {row['arch']}",
            python,
            row["torch"] or "none",
            _gpus(row["gpus"]),
        )
        alike.setdefault(kind, []).append(row)
    return table(
        ("hosts", "system", "python", "torch", "gpus", "memory", "disk free", "/dev/shm"),
        (
            (
                wording.host_list(row["name"] for row in own),
                *kind,
                *(_least(own, key) for key in ("memory_bytes", "disk_free_bytes", "shm_bytes")),
            )
            for kind, own in alike.items()
        ),
    )


def _gpus(gpus: Sequence[Row]) -> str:
    names = [gpu["name"].removeprefix("NVIDIA ") for gpu in gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _least(rows: Sequence[Row], key: str) -> str:
    sizes = [row[key] for row in rows if row.get(key) is not None]
    if not sizes:
        return ""
    least = wording.size(min(sizes))
    return least if least == wording.size(max(sizes)) else f"{least}+"


def _paths(rows: Sequence[Row]) -> Table:
    cells = {(row["from"], row["to"]): _cell(row) for row in rows}
    sources = list(dict.fromkeys(source for source, _ in cells))
    targets = list(dict.fromkeys([*sources, *(target for _, target in cells)]))
    if len(targets) <= MAX_GRID_HOSTS:
        lines = ((source, *(cells.get((source, target), "-") for target in targets)) for source in sources)
        return table(("from \\ to", *targets), lines)
    ranked = sorted(rows, key=lambda row: (row["ok"], row["bytes_per_second"] or 0))
    picks = [*(("slowest", row) for row in ranked[:5]), ("median", ranked[len(ranked) // 2]), ("fastest", ranked[-1])]
    return table(("path", "from", "to", "result"), ((kind, r["from"], r["to"], _cell(r)) for kind, r in picks))


def _cell(row: Row) -> Text:
    if not row["ok"]:
        return state("FAILED")
    rate = f"{wording.bit_rate(row['bytes_per_second'])}, " if row["bytes_per_second"] else ""
    return Text(f"{rate}{row['round_trip'] * 1000:.{1 if row['round_trip'] < 0.01 else 0}f} ms")

"""Drawing `top`: a row for each GPU where that fits the terminal, else a row for each host, else a grid of hosts."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from launcher.cli.tables import table
from launcher.cli.terminal import Terminal, plain
from launcher.contract import wording
from launcher.contract.top import GpuLoad, HostLoad, Top, Waiting

BARS = "▁▂▃▄▅▆▇"  # a full block would touch the row above
HISTORY = 10  # readings
QUEUE_ROWS = 3  # on a full screen
WIDE, WIDER = 100, 120  # columns. On a narrower screen graphs are shorter, which leaves room for who holds a GPU
LEGEND = "a dot is a free GPU, and a bar is the use of a taken one"


def keep_showing(terminal: Terminal, tops: Iterator[Top]) -> None:
    console, screen = terminal.console(), Screen()
    first = next(tops)  # before the screen is taken over, since a login may ask for a password
    with Live(console=console, screen=True, auto_refresh=False) as live:
        for top in itertools.chain([first], tops):
            live.update(screen.draw(top, console.width, console.height), refresh=True)


class Screen:
    def __init__(self) -> None:
        self._history: dict[tuple[str, str], deque[float]] = {}
        self._length, self._is_narrow = HISTORY, False

    def draw(self, top: Top, width: int = 0, height: int | None = None) -> Group:
        """Draw the next picture. Without a `height` it has everything, and no graphs."""
        gpu_rows = sum(max(1, len(host.gpus)) for host in top.hosts)
        for_queue = min(len(top.queue), QUEUE_ROWS) + 3 if top.queue else 0
        room = gpu_rows if height is None else max(1, height - 3 - for_queue)
        if height is not None:
            self._remember(top)
            self._length, self._is_narrow = HISTORY if width >= WIDER else 6 if width >= WIDE else 4, width < WIDE
        if gpu_rows <= room:
            body = self._by_gpu(top.hosts)
        elif len(top.hosts) <= room:
            body = table(("host", "cpu", "memory", "gpus", "use", "held by"), map(self._host_row, top.hosts))
        else:
            body = _grid(top.hosts, width, room)
        queue = top.queue if height is None else top.queue[: max(QUEUE_ROWS, height - body.row_count - 6)]
        has_marks = gpu_rows > room and any(host.gpus for host in top.hosts)
        hints = [LEGEND] * has_marks + ["Ctrl-C quits"] * (height is not None)
        hint = Text("; ".join(hints), "dim", no_wrap=True, overflow="ellipsis")
        return Group(_headline(top), hint, body, *_queue(queue, len(top.queue) - len(queue)))

    def _remember(self, top: Top) -> None:
        for host in top.hosts:
            readings = {"cpu": host.cpu_percent, "memory": _share(host.memory_used, host.memory_total)}
            readings |= {str(gpu.index): gpu.percent for gpu in host.gpus} | {"gpus": _mean_use(host)}
            for name, percent in readings.items():
                if percent is not None:
                    self._history.setdefault((host.name, name), deque(maxlen=HISTORY)).append(percent)

    def _graph(self, host: HostLoad, name: str, figure: str) -> Text:
        history = self._history.get((host.name, name))
        if not history or not figure:
            return Text(figure)
        return Text.assemble(("".join(map(_bar, history))[-self._length :].rjust(self._length), "cyan"), " ", figure)

    def _host_cells(self, host: HostLoad) -> Sequence[str | Text]:
        if host.error:
            return Text(plain(host.name), "bold red"), Text("down", "red"), ""
        memory = self._graph(host, "memory", _gigabytes(host.memory_used, host.memory_total))
        return (
            Text(plain(host.name), "bold"),
            self._graph(host, "cpu", _percent(host.cpu_percent)),
            _percent(_share(host.memory_used, host.memory_total)) if self._is_narrow else memory,
        )

    def _by_gpu(self, hosts: Sequence[HostLoad]) -> Table:
        rows: list[Sequence[str | Text]] = []
        for host in hosts:
            own = self._host_cells(host)
            for gpu in host.gpus:
                use = self._graph(host, str(gpu.index), _percent(gpu.percent))
                rows.append((*own, str(gpu.index), use, _gigabytes(gpu.memory_used, gpu.memory_total), _holder(gpu)))
                own = ("", "", "")
            if not host.gpus:
                rows.append((*own, "", "", "", _holders(host)))
        return table(("host", "cpu", "memory", "gpu", "use", "memory", "held by"), rows)

    def _host_row(self, host: HostLoad) -> Sequence[str | Text]:
        use = self._graph(host, "gpus", _percent(_mean_use(host)))
        return *self._host_cells(host), _marks(host), use, _holders(host)


def _headline(top: Top) -> Text:
    gpus = [gpu for host in top.hosts for gpu in host.gpus]
    down = [plain(host.name) for host in top.hosts if host.error]
    line = Text(wording.counted(len(top.hosts), "host"), no_wrap=True, overflow="ellipsis")
    if gpus:
        line.append(f", {sum(map(_is_free, gpus))} of {wording.counted(len(gpus), 'GPU')} free")
    line.append(f", {len(top.queue)} queued")
    if down:
        line.append(f", no answer from {wording.some(down)}", "red")
    return line


def _queue(queue: Sequence[Waiting], hidden: int) -> list[Text | Table]:
    if not queue:
        return []
    rows = (
        (each.job, each.user, str(each.gpus), wording.duration(time.time() - each.since), wording.host_list(each.hosts))
        for each in queue
    )
    more = [Text(f"and {hidden} more", "dim")] if hidden else []
    return [Text(), table(("queued", "user", "gpus", "waited", "on"), rows), *more]


def _grid(hosts: Sequence[HostLoad], width: int, rows: int) -> Table:
    """Fit the hosts in columns. Each has its CPU's use, where that fits, and a mark for each GPU.

    If even that is too wide, the names lose what they all begin with.
    """
    name_width = max(len(host.name) for host in hosts)
    common = len(os.path.commonprefix([host.name[:-1] for host in hosts]).rstrip("0123456789"))  # noqa: RUF071
    for has_cpu, cut in ((True, 0), (False, 0), (False, common)):
        cells = [
            Text.assemble(
                (plain(host.name[cut:]).ljust(name_width - cut + 1), "bold red" if host.error else "bold"),
                _percent(host.cpu_percent) + " " if (has_cpu or not host.gpus) and not host.error else "",
                ("down", "red") if host.error else _marks(host),
            )
            for host in hosts
        ]
        columns = max(1, (width + 2) // (max(cell.cell_len for cell in cells) + 2))
        if columns * (rows + 1) >= len(cells):
            break
    height = min(rows + 1, -(-len(cells) // columns))
    if len(cells) > (most := columns * height):
        cells[most - 1 :] = [Text(f"and {len(cells) - most + 1} more", "dim")]
    grid = Table.grid(padding=(0, 2))
    for row in range(height):
        grid.add_row(*cells[row::height])
    return grid


def _marks(host: HostLoad) -> Text:
    return Text.assemble(
        *(("·", "green") if _is_free(gpu) else (_bar(gpu.percent or 0), "yellow") for gpu in host.gpus)
    )


def _holder(gpu: GpuLoad) -> Text:
    if _is_free(gpu):
        return Text("free", "green")
    users = dict.fromkeys(filter(None, (gpu.user, *(process.user for process in gpu.users))))
    commands = dict.fromkeys(_short(process.command) or f"pid {process.pid}" for process in gpu.users)
    parts = ((", ".join(users), "yellow"), (gpu.job or "", "bold"), ("; ".join(commands), "dim"))
    return Text(" ").join(Text(plain(text), style) for text, style in parts if text)


def _holders(host: HostLoad) -> Text:
    if host.error:
        return Text(plain(host.error), "red")
    strangers = (process.user or f"pid {process.pid}" for gpu in host.gpus if not gpu.job for process in gpu.users)
    return Text(plain(", ".join(dict.fromkeys([*host.jobs, *strangers]))))


def _short(command: str | None) -> str:
    program, space, rest = (command or "").partition(" ")
    return program.rpartition("/")[2] + space + rest


def _is_free(gpu: GpuLoad) -> bool:
    return gpu.job is None and not gpu.users


def _mean_use(host: HostLoad) -> float | None:
    known = [gpu.percent for gpu in host.gpus if gpu.percent is not None]
    return sum(known) / len(known) if known else None


def _share(used: int | None, total: int | None) -> float | None:
    return 100 * used / total if used is not None and total else None


def _bar(percent: float) -> str:
    return BARS[max(0, min(len(BARS) - 1, int(percent * len(BARS) / 100)))]


def _percent(percent: float | None) -> str:
    return "" if percent is None else f"{percent:3.0f}%"


def _gigabytes(used: int | None, total: int | None) -> str:
    return f"{used / 1e9:.0f}/{total / 1e9:.0f} GB".rjust(8) if used is not None and total else ""

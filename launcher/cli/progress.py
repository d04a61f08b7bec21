"""Progress bars on stderr."""

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Display
from rich.table import Column

from launcher.contract import wording
from launcher.contract.events import Progress


class Bars:
    def __init__(self) -> None:
        self._display = Display(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=Console(stderr=True),
            transient=True,
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._tasks: dict[str, TaskID] = {}

    def update(self, progress: Progress) -> bool:
        """False once no task is left."""
        task, done, total, unit, detail = progress
        if total is not None and done >= total:
            if task in self._tasks:
                self._display.remove_task(self._tasks.pop(task))
            return bool(self._tasks)
        if unit == "bytes":
            detail = f"{wording.size(done)}{f' of {wording.size(total)}' if total else ''} {detail}"
        if task not in self._tasks:
            self._tasks[task] = self._display.add_task(task, total=total, detail=detail)
        self._display.update(self._tasks[task], completed=done, total=total, detail=detail)
        self._display.start()
        return True

    def pause(self) -> None:
        """Make room for other output, until the next update."""
        self._display.stop()

    def close(self) -> None:
        self._display.stop()

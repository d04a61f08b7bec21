"""`status --watch`."""

import contextlib
import json
import sys
import time
from collections.abc import Callable

from rich.live import Live

from launcher.cli.tables import show, status_screen
from launcher.cli.terminal import Terminal, is_terminal
from launcher.contract.errors import Unreachable
from launcher.contract.records import to_data
from launcher.contract.status import RunStatus

EVERY = 1.0


def keep_showing(terminal: Terminal, look: Callable[[], RunStatus]) -> RunStatus:
    """Show the status until the run ends: in place on a terminal, else one after another, with --json one to a line."""
    status = look()
    in_place = is_terminal(sys.stdout) and not terminal.json
    live = Live(console=terminal.console(), auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live if in_place else contextlib.nullcontext():
        while True:
            if in_place:
                live.update(status_screen(status, terminal.hint), refresh=True)
            elif terminal.json:
                print(json.dumps(to_data(status)), flush=True)
            else:
                show(terminal, status_screen(status, terminal.hint))
            if not status.live:
                break
            time.sleep(EVERY)
            try:
                status = look()
            except Unreachable:
                status = status._replace(notes=("no host can be reached; this is the last that was seen",))
    return status

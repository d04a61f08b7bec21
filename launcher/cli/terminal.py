"""Where all output goes: the job's lines and results to stdout, ddpctl's own words to stderr."""

import contextlib
import json
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TextIO

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.events import Event, Lines, Note, Progress
from launcher.contract.records import to_data

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.cli.progress import Bars
    from launcher.cli.redraw import RankBars
    from launcher.contract.prompter import Prompter

_HOST_COLOURS = (36, 33, 35, 32, 34, 96, 93, 95, 92, 94)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMAND = re.compile(
    r"(?P<verb>ddpctl (?:status|logs|stop|wait|runs|attach|stacks|pull|top|chat|forward|test|exec))\b(?P<rest>[^`]*)"
)
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_BYTES = bytes([9, 10, *range(32, 127), *range(128, 194), *range(195, 256)])
RED, YELLOW, GREEN, DIM, BOLD = "1;31", "1;33", "1;32", "2", "1"


def plain(text: str) -> str:
    """Remove escape sequences and control characters from a host's text."""
    return _ESCAPES.sub("", text) if _CONTROLS.search(text) else text


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


class Terminal:
    def __init__(self, *, json: bool, verbose: bool, choice: Mapping[str, str] | None = None) -> None:
        """`choice` has the options with which the user chose the job, such as --name."""
        self.json, self.verbose, self._choice = json, verbose, choice or {}
        self._began = time.monotonic()
        self._lock = threading.RLock()
        self._bars: Bars | None = None
        self._rank_bars: RankBars | None = None
        self._colours: dict[str, int] = {}
        for stream in (sys.stdout, sys.stderr):
            # Windows would write to a pipe or a file in the ANSI code page.
            encoding = "utf-8" if os.name == "nt" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
        if os.name == "nt":
            os.system("")  # which switches the console to ANSI escapes
        if verbose:
            self._show_debug_log()

    def prompter(self) -> "Prompter | None":
        from launcher.cli.prompts import terminal_prompter

        return terminal_prompter()

    def show(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Lines):
                # With --json, stdout holds one JSON document and nothing else.
                self.lines(event, sys.stderr if self.json else sys.stdout)
            elif isinstance(event, Note):
                self.say(event.text, DIM)
            elif isinstance(event, Progress):
                self._progress(event)
            else:
                self.finding(event)

    def lines(self, lines: Lines, stream: TextIO) -> None:
        self.end_progress()
        coloured = _has_colour(stream)
        tag, text, ending = f"[{lines.host}:{lines.source}]", lines.text, ""
        # Deleting the ordinary bytes is far quicker than searching for the others.
        if text.encode("utf-8", "replace").translate(None, _PLAIN_BYTES):
            text = _ESCAPES.sub(lambda found: found[0] if coloured and _is_colour(found[0]) else "", text)
            ending = "\x1b[0m" if coloured else ""
        if coloured:
            colour = _HOST_COLOURS[self._colours.setdefault(lines.host, len(self._colours)) % len(_HOST_COLOURS)]
            tag = f"\x1b[{colour}m{tag}\x1b[0m"
        if lines.redrawn and is_terminal(stream):
            from launcher.cli.redraw import RankBars

            self._rank_bars = self._rank_bars or RankBars(stream)
            self._rank_bars.update(tag, text[:-1])
            return
        if self._rank_bars:
            self._rank_bars.erase()
            self._rank_bars.settle(tag, text)
        stream.write(f"{tag} " + text[:-1].replace("\n", f"\n{tag} ") + f"{ending}\n")
        stream.flush()
        if self._rank_bars:
            self._rank_bars.draw()

    def say(self, text: str, style: str = "", stream: TextIO | None = None) -> None:
        stream = stream or sys.stderr
        stamp = f"[{time.monotonic() - self._began:6.3f}] " if self.verbose and stream is sys.stderr else ""
        self._write(stamp + self._styled(text, style, stream), stream)

    def hint(self, text: str) -> str:
        """Add the options that chose the job to each command in `text`, so that it acts on the same job."""

        def complete(command: re.Match[str]) -> str:
            given = command["rest"].split()
            words = [word for pair in self._choice.items() if pair[0] not in given for word in pair]
            return f"{command['verb']}{' ' if words else ''}{shlex.join(words)}{command['rest']}"

        return _COMMAND.sub(complete, text)

    def finding(self, finding: Finding, stream: TextIO | None = None) -> None:
        stream = stream or sys.stderr
        label = self._styled(f"{finding.severity}:", RED if finding.severity == "error" else YELLOW, stream)
        hosts = f"{wording.host_list(finding.hosts)}: " if finding.hosts else ""
        remedy = f"\n  fix: {self.hint(finding.remedy)}" if finding.remedy else ""
        self._write(f"{label} {plain(hosts + finding.message + remedy)}", stream)

    def data(self, value: Any) -> None:
        self._write(json.dumps(to_data(value), indent=2), sys.stdout)

    def console(self) -> "Console":
        """Make a console for tables on stdout. Give it `Text`, never strings from a host."""
        from rich.console import Console

        self.end_progress()
        width = None if is_terminal(sys.stdout) else 4000
        return Console(markup=False, emoji=False, highlight=False, width=width, force_terminal=is_terminal(sys.stdout))

    def fail(self, error: Exception) -> int:
        if self.verbose:
            import traceback

            traceback.print_exception(error)
        if not isinstance(error, DdpctlError):
            remedy = "this is a fault in ddpctl: please report it, with the output of --verbose"
            error = DdpctlError(Finding(f"{type(error).__name__}: {error}", remedy))
        for finding in error.findings:
            self.finding(finding)
        if self.json:
            self.data({"ok": False, "findings": error.findings})
        return error.exit_code

    def end_progress(self) -> None:
        with self._lock:
            if self._bars:
                self._bars.close()
                self._bars = None

    def _show_debug_log(self) -> None:
        import logging
        import platform

        from launcher import __version__

        say = self.say

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                with contextlib.suppress(OSError):  # a closed stderr must not fail the step that is logged
                    say(f"debug: {self.format(record)}", DIM)

        logger = logging.getLogger("launcher")
        logger.addHandler(Handler())
        logger.setLevel(logging.DEBUG)
        logger.debug("ddpctl %s, Python %s, %s", __version__, platform.python_version(), platform.platform())

    def _progress(self, progress: Progress) -> None:
        if is_terminal(sys.stderr):
            from launcher.cli.progress import Bars

            self._bars = self._bars or Bars()
            if not self._bars.update(progress._replace(task=plain(progress.task), detail=plain(progress.detail))):
                self.end_progress()

    def _write(self, text: str, stream: TextIO) -> None:
        with self._lock:
            if self._bars:
                self._bars.pause()
            self._rank_bars = None  # they stay as they were last drawn
            print(text, file=stream, flush=True)

    def _styled(self, text: str, style: str, stream: TextIO) -> str:
        return f"\x1b[{style}m{plain(text)}\x1b[0m" if style and _has_colour(stream) else plain(text)


def _is_colour(escape: str) -> bool:
    return escape.startswith("\x1b[") and escape.endswith("m")

"""Where all output goes: the job's lines and results to stdout, ddpctl's own words to stderr."""

import json
import os
import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, TextIO

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.events import Event, Lines, Note, Progress
from launcher.contract.records import to_data

if TYPE_CHECKING:
    from rich.console import Console

    from launcher.cli.progress import Bars
    from launcher.remote.channel import Prompter

_HOST_COLOURS = (36, 33, 35, 32, 34, 96, 93, 95, 92, 94)
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_BYTES = bytes([9, 10, *range(32, 127), *range(128, 194), *range(195, 256)])
RED, YELLOW, GREEN, DIM, BOLD = "1;31", "1;33", "1;32", "2", "1"


def plain(text: str) -> str:
    """Text from a host, without anything that a terminal would obey."""
    return _ESCAPES.sub("", text) if _CONTROLS.search(text) else text


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


class Terminal:
    def __init__(self, *, json: bool, verbose: bool) -> None:
        self.json, self.verbose = json, verbose
        self._began = time.monotonic()
        self._lock = threading.RLock()
        self._bars: Bars | None = None
        self._colours: dict[str, int] = {}
        for stream in (sys.stdout, sys.stderr):
            # Windows would write to a pipe or a file in the ANSI code page.
            encoding = "utf-8" if os.name == "nt" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
        if os.name == "nt":
            os.system("")  # which switches the console to ANSI escapes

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
        stream.write(f"{tag} " + text[:-1].replace("\n", f"\n{tag} ") + f"{ending}\n")
        stream.flush()

    def say(self, text: str, style: str = "", stream: TextIO | None = None) -> None:
        stream = stream or sys.stderr
        stamp = f"[{time.monotonic() - self._began:6.3f}] " if self.verbose and stream is sys.stderr else ""
        self._write(stamp + self._styled(text, style, stream), stream)

    def finding(self, finding: Finding, stream: TextIO | None = None) -> None:
        stream = stream or sys.stderr
        label = self._styled(f"{finding.severity}:", RED if finding.severity == "error" else YELLOW, stream)
        hosts = f"{wording.host_list(finding.hosts)}: " if finding.hosts else ""
        remedy = f"\n  fix: {finding.remedy}" if finding.remedy else ""
        self._write(f"{label} {plain(hosts + finding.message + remedy)}", stream)

    def data(self, value: Any) -> None:
        self._write(json.dumps(to_data(value), indent=2), sys.stdout)

    def console(self) -> "Console":
        """For tables on stdout. Give it `Text`, never strings from a host."""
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
            print(text, file=stream, flush=True)

    def _styled(self, text: str, style: str, stream: TextIO) -> str:
        return f"\x1b[{style}m{plain(text)}\x1b[0m" if style and _has_colour(stream) else plain(text)


def _is_colour(escape: str) -> bool:
    return escape.startswith("\x1b[") and escape.endswith("m")

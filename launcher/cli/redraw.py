"""The ranks' progress bars, kept at the bottom of a terminal and redrawn there."""

import re
import shutil
from typing import TextIO

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LABEL = re.compile(r"[^\d|%\[]*")


class RankBars:
    """One row for each rank that redraws a line. Call `erase` before anything else is printed, and `draw` after it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._rows: dict[str, str] = {}  # by the rank's tag
        self._drawn = 0

    def update(self, tag: str, state: str) -> None:
        self.erase()
        state = _COLOUR.sub("", state)
        if tag in self._rows and _label(self._rows[tag]) != _label(state):  # another bar, so the last one has ended
            self._stream.write(f"{tag} {self._rows[tag]}\n")
        self._rows[tag] = state
        self.draw()

    def settle(self, tag: str, text: str) -> None:
        """Before these lines are printed, end the rank's row if one of them is its last state, or if it is full."""
        if tag in self._rows and _label(self._rows[tag]) in map(_label, text.splitlines()):
            del self._rows[tag]
        elif "100%" in self._rows.get(tag, ""):
            self._stream.write(f"{tag} {self._rows.pop(tag)}\n")

    def erase(self) -> None:
        if self._drawn:
            self._stream.write(f"\x1b[{self._drawn}A\r\x1b[J")
            self._drawn = 0

    def draw(self) -> None:
        size = shutil.get_terminal_size()
        rows = [f"{tag} {state}" for tag, state in self._rows.items()][: max(1, size.lines - 2)]
        if rows:
            # With wrapping off, a long row takes one line, so that `erase` goes up by the right number.
            self._stream.write("\x1b[?7l" + "".join(f"{row}\n" for row in rows) + "\x1b[?7h")
        self._drawn = len(rows)
        self._stream.flush()


def _label(state: str) -> str:
    found = _LABEL.match(_COLOUR.sub("", state))
    return found[0].strip() if found else ""

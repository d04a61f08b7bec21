"""What rank 0 has to tell the user. `status` shows the lines of this file."""

from __future__ import annotations

import contextlib
import os
import threading


class Notes:
    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._lines: dict[str, str | None] = {}

    def put(self, topic: str, line: str | None) -> None:
        with self._lock, contextlib.suppress(OSError):  # a full disk must not end the job
            if self._lines.get(topic) != line:
                self._lines[topic] = line
                with open(self._path + ".new", "w", encoding="utf-8") as file:
                    file.writelines(f"{each}\n" for each in self._lines.values() if each)
                os.replace(self._path + ".new", self._path)

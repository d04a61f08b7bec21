"""The parts of a run's record that are too large for its plan: the uncommitted diff, and the packages' versions."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence

from launcher.host.runs.rundir import RunDir, write_whole

DIFF, PACKAGES = "changes.diff", "packages.json"


def write(run: RunDir, diff: str, import_path: Sequence[str]) -> None:
    packages: dict[str, str] = {}
    for folder in import_path:
        with contextlib.suppress(OSError):
            for stem, ending in map(os.path.splitext, os.listdir(folder)):
                name, _, version = stem.partition("-")
                if ending in (".dist-info", ".egg-info") and version:
                    packages.setdefault(name.lower().replace("_", "-"), version.partition("-")[0])
    with contextlib.suppress(OSError):  # the run is under way by now, and a full disk must not undo that
        write_whole(run.file(PACKAGES), json.dumps(packages, sort_keys=True))
        if diff:
            write_whole(run.file(DIFF), diff)


def read(run: RunDir) -> tuple[str, dict[str, str]]:
    return _text(run.file(DIFF)), json.loads(_text(run.file(PACKAGES)) or "{}")


def _text(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, encoding="utf-8", newline="") as file:
        return file.read()
    return ""

"""Finding the checkpoints in a workdir, so that a launch can tell whether the hosts have the same ones."""

from __future__ import annotations

import contextlib
import os
from collections import deque

from launcher.host.transfer.formats import ends_of, is_like_a_checkpoint, sample_of

MAX_ENTRIES = 5000  # that are looked at, those nearest to the top first
MAX_PER_FOLDER = 500  # one with more holds data
MAX_FOUND = 100
_PASSED_OVER = ("pulled", "__pycache__", "node_modules", "site-packages")


def checkpoints_in(workdir: str, since: float = float("-inf")) -> dict[str, str]:
    """Returns a fingerprint of each file's content, by name. It leaves out those last written before `since`."""
    found: dict[str, str] = {}
    folders, seen = deque([""]), 0
    while folders and seen < MAX_ENTRIES:
        folder = folders.popleft()
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(os.path.join(workdir, folder)))
            seen += len(names)
            if folder and (len(names) > MAX_PER_FOLDER or "pyvenv.cfg" in names or "conda-meta" in names):
                continue
            for name in (folder + name for name in names if not name.startswith(".") and name not in _PASSED_OVER):
                path = os.path.join(workdir, name)
                if os.path.isdir(path) and not os.path.islink(path):
                    folders.append(f"{name}/")
                elif is_like_a_checkpoint(name) and os.path.isfile(path) and len(found) < MAX_FOUND:
                    with open(path, "rb") as file:
                        status = os.fstat(file.fileno())
                        if status.st_mtime >= since:
                            found[name] = f"{status.st_size}:{sample_of(*ends_of(file, status.st_size))}"
    return found

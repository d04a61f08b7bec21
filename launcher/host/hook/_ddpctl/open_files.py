"""On Windows, lets a rank wait a moment for a reader of a file or folder that it renames or deletes.

Windows refuses both while anyone has the file open. The supervisor lists shared folders, opens their files block by
block, and reads what the other extensions write, so without this a healthy job could fail at any save.
"""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

WAIT, PAUSE = 2.0, 0.005  # seconds
ACCESS_DENIED, SHARING_VIOLATION = 5, 32


def install() -> None:
    if os.name != "nt":
        return
    from functools import partial  # unlike a function, it does not become a method in the classes of pathlib

    run = os.path.dirname(os.path.dirname(os.environ.get("DDPCTL_GROUP_FILE", "")))
    folders = tuple(os.path.join(_plain(each), "") for each in (os.environ.get("DDPCTL_WORKDIR"), run) if each)
    for name in ("replace", "rename"):
        setattr(os, name, partial(_retry, getattr(os, name), (ACCESS_DENIED, SHARING_VIOLATION), folders))
    for name in ("remove", "unlink", "rmdir"):
        setattr(os, name, partial(_delete, getattr(os, name), folders))


def _plain(path: Any) -> str:
    return os.path.normcase(os.path.abspath(os.fsdecode(path)))


def _delete(call: Callable[..., None], folders: tuple[str, ...], path: Any, **kw: Any) -> None:
    _retry(call, (SHARING_VIOLATION,), folders, path, **kw)  # here, access is denied only to a read-only file
    # Where deletion is not immediate, the name stays while anyone asks for its size, and so its folder is not empty.
    deadline = time.monotonic() + WAIT
    while _plain(path).startswith(folders) and os.path.lexists(path) and time.monotonic() < deadline:
        time.sleep(PAUSE)


def _retry(call: Callable[..., None], codes: tuple[int, ...], folders: tuple[str, ...], *args: Any, **kw: Any) -> None:
    deadline = time.monotonic() + WAIT
    while True:
        try:
            return call(*args, **kw)
        except PermissionError as error:
            is_ours = any(_plain(path).startswith(folders) for path in (error.filename, error.filename2) if path)
            if getattr(error, "winerror", None) not in codes or not is_ours or time.monotonic() > deadline:
                raise
        time.sleep(PAUSE)

"""The Windows libraries, and handles that close themselves."""

from __future__ import annotations

import ctypes
from typing import Any

# The type checker knows only the platform that it runs on.
_windows_ctypes: Any = ctypes


def library(name: str) -> Any:
    return _windows_ctypes.WinDLL(name, use_last_error=True)


def last_error() -> OSError:
    error: OSError = _windows_ctypes.WinError(_windows_ctypes.get_last_error())
    return error


class Handle(ctypes.c_void_p):
    """False if the call that gave it failed."""

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        if self:
            kernel32.CloseHandle(self)


kernel32, ntdll = library("kernel32"), library("ntdll")
for _name in ("OpenProcess", "OpenEventW", "CreateJobObjectW", "CreateToolhelp32Snapshot"):
    getattr(kernel32, _name).restype = Handle

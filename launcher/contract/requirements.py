"""Telling whether a requirements file has changed."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from collections.abc import Iterator

_NESTED = re.compile(r"(?:-[rc]|--requirement[= ]|--constraint[= ])\s*(.+)")
_LOCAL = re.compile(r"(?:-e\s*|--editable[= ]\s*|[\w.\[\],-]+\s*@\s*(?:file:(?://)?)?)?([^;\[]+)")
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def digest(file: str, workdir: str) -> str:
    """Covers nested files, local archives and the build files of local projects. Raises OSError if `file` is gone."""
    hashed = hashlib.sha256()
    for content in _contents(os.path.join(workdir, os.path.expanduser(file)), workdir, set()):
        hashed.update(hashlib.sha256(content).digest())
    return hashed.hexdigest()[:12]


def _contents(path: str, workdir: str, seen: set[str]) -> Iterator[bytes]:
    seen.add(os.path.realpath(path))
    lines = _lines(_read(path))
    yield "\n".join(lines).encode()
    for line in lines:
        if nested := _NESTED.fullmatch(line):
            other = os.path.join(os.path.dirname(path), nested[1].strip("'\""))
            # One that is missing, or a URL, is the installer's to deal with.
            if os.path.isfile(other) and os.path.realpath(other) not in seen:
                yield from _contents(other, workdir, seen)
        elif (local := _LOCAL.match(line)) and _is_path(name := local[1].strip().strip("'\"")):
            target = os.path.join(workdir, name)
            files = [target, *(os.path.join(target, each) for each in _BUILD_FILES)]
            yield from (_read(file) for file in files if os.path.isfile(file))


def _is_path(name: str) -> bool:
    return name.startswith(".") or "/" in name or name.endswith((".whl", ".tar.gz", ".zip"))


def _lines(data: bytes) -> list[str]:
    """Without comments and blank lines, whose changes are not worth an install."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell saves `pip freeze > file`
    text = re.sub(r"\\\r?\n", "", data.decode("utf-16" if wide else "utf-8-sig", "replace"))
    return [kept for line in text.splitlines() if (kept := re.sub(r"(^|\s)#.*", "", line).strip())]


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()

"""Reads a small text file, however its editor saved it."""

import json
import os
import re
from pathlib import Path

from launcher.contract.errors import ConfigError, Finding

MAX_BYTES = 1 << 20


def shown(path: Path) -> str:
    """Returns the path for a message: relative if it is below the current folder."""
    try:
        return str(Path(os.path.abspath(path)).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def finding_at(path: Path, line: int | None, cause: str, remedy: str | None) -> Finding:
    return Finding(f"{shown(path)} line {line}: {cause}" if line else f"{shown(path)}: {cause}", remedy)


def read_text(path: Path) -> str:
    """Returns the file's text, with no byte-order mark and with plain newlines."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(finding_at(path, None, f"cannot be read: {error.strerror}", "check the path")) from None
    if len(data) > MAX_BYTES:
        raise ConfigError(finding_at(path, None, "is over 1 MB, so it is no hosts file", "check the path"))
    if data.startswith(b"{\\rtf"):
        remedy = "save it as plain text (TextEdit: Format > Make Plain Text)"
        raise ConfigError(finding_at(path, 1, "the file is rich text (RTF)", remedy))
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, -16 or -32, with or without a byte-order mark
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        cause = f"byte 0x{error.object[error.start]:02X} is not valid {error.encoding.upper()}"
        raise ConfigError(finding_at(path, line, cause, "save the file as UTF-8")) from None
    # A final Ctrl-Z is what `copy a+b` leaves on Windows.
    text = re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        remedy = "save the file as UTF-8; PowerShell's >> appends UTF-16 to any file"
        raise ConfigError(finding_at(path, line, "there is a NUL byte", remedy))
    # Pasted with its Markdown fence. The fence's lines are emptied, so the others keep their numbers.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text

"""A small text file, however its editor saved it."""

import codecs
import os
import re
from pathlib import Path

from launcher.contract.errors import ConfigError, Finding

MAX_BYTES = 1 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def shown(path: Path) -> str:
    """The path as a message gives it: short when the file is at hand."""
    try:
        return str(Path(os.path.abspath(path)).relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def finding_at(path: Path, line: int | None, cause: str, remedy: str | None) -> Finding:
    return Finding(f"{shown(path)} line {line}: {cause}" if line else f"{shown(path)}: {cause}", remedy)


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with plain newlines."""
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
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"byte 0x{data[error.start]:02X} is not valid {encoding.upper()}"
        raise ConfigError(finding_at(path, line, cause, "save the file as UTF-8")) from None
    # A final Ctrl-Z is what `copy a+b` leaves on Windows.
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        remedy = "save the file as UTF-8; PowerShell's >> appends UTF-16 to any file"
        raise ConfigError(finding_at(path, line, "there is a NUL byte", remedy))
    # Pasted with its Markdown fence. The fence's lines are emptied, so the others keep their numbers.
    fenced = re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"

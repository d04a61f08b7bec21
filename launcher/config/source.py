"""The TOML of a hosts file: its data, and the line that each key stands on."""

import re
import tomllib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.config.text import finding_at, read_text
from launcher.config.values import Decimal
from launcher.contract.errors import ConfigError, Finding

Key = tuple[str, ...]

MAX_KEY_PARTS = 50  # tomllib's memory grows with the square of this
_LONG_KEY = re.compile(
    rf"""(?m)(?:^|[\[{{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){{{MAX_KEY_PARTS}}}"""
)

# What a line that does not parse may hold, the cause, and the remedy. The first match wins.
_TYPOS = (
    (
        r"""^[^#"']*[\u2018-\u201f\u00ab\u00bb]|[\u2019\u201c\u201d][\s,\]}]*$|[\u201c\u201d]\s*,""",
        "typographic quotes are not TOML",
        'retype them as " (TextEdit: turn off Edit > Substitutions > Smart Quotes)',
    ),
    (
        r"""^[^#"']*[\u00a0\u2000-\u200f\u202f\u2060\u3000\ufeff]|[\u00a0\u200b\u3000][\s\]]*($|["'])""",
        "there is a no-break space or an invisible character",
        "retype the line",
    ),
    (
        r'"[^"]*(\b[A-Za-z]:\\|\\[^btnfr"\\u])',
        'a backslash starts an escape between " quotes',
        r"put a Windows path between single quotes, as in 'C:\Users\ml', or write it with /",
    ),
    (r"^\s*\[hosts\.[^\"'\]]*[@:\[]", "this host's name needs quotes", 'write it as [hosts."ml@gpu[01-04]"]'),
    (
        r"=\s*\[?\s*(?![\d.]+\s*[,\]]|true|false)[^\s\"'\[\]{]",
        "the value is not valid TOML",
        'put text between " quotes',
    ),
)


class Source:
    """Collects the problems that are found in one file, so that all are reported at once."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._text = read_text(path) if path else ""
        self._problems: list[tuple[int, Finding]] = []
        self.data = _parse(path, self._text) if path else {}

    def refuse(self, key: Key, cause: str, remedy: str | None, item: str | None = None) -> None:
        """Note a problem with `key`, or with `item` in its list. With an empty key it is not the file's problem."""
        line = self._line(key, item) if key else None
        finding = finding_at(self.path, line, cause, remedy) if self.path and key else Finding(cause, remedy)
        self._problems.append((line or 0, finding))

    def raise_if_refused(self) -> None:
        if self._problems:
            in_order = sorted(self._problems, key=lambda problem: problem[0])
            raise ConfigError(*dict.fromkeys(finding for _, finding in in_order))

    def _line(self, key: Key, item: str | None) -> int | None:
        for length in range(len(key), 0, -1):
            if found := self._places.get(tuple(map(fold, key[:length]))):
                first, lines = found
                quoted = (f'"{item}"', f"'{item}'") if item else ()
                hits = [n for n, line in enumerate(lines) if any(text in line for text in quoted)]
                return first + (hits[-1] if hits else 0)
        return None

    @cached_property
    def _places(self) -> dict[Key, tuple[int, list[str]]]:
        """Finds each key's lines by parsing each statement on its own, because tomllib keeps no positions."""
        places: dict[Key, tuple[int, list[str]]] = {}
        table: Key = ()
        pending: list[str] = []
        for number, line in enumerate(self._text.split("\n"), 1):
            pending.append(line)
            if len(pending) > 1 and not re.search(r"""[\]}]\s*(#|$)|\"\"\"|'''""", line):
                continue
            try:
                keys = list(_keys(tomllib.loads("\n".join(pending))))
            except tomllib.TOMLDecodeError:
                continue
            header = pending[0].lstrip().startswith("[")
            for key in keys:
                places.setdefault(key if header else table + key, (number - len(pending) + 1, pending))
            table, pending = keys[-1] if header else table, []
        return places


def fold(name: str) -> str:
    """Normalises a key: `Master-Port` becomes `master_port`."""
    return name.strip().lower().replace("-", "_")


def _keys(data: dict[str, Any]) -> Iterator[Key]:
    for name, value in data.items():
        yield (fold(name),)
        if isinstance(value, dict):
            yield from ((fold(name), *rest) for rest in _keys(value))


def _parse(path: Path, text: str) -> dict[str, Any]:
    if found := _LONG_KEY.search(text):
        cause = f"a key has more than {MAX_KEY_PARTS} parts"
        raise ConfigError(finding_at(path, text.count("\n", 0, found.end()) + 1, cause, "shorten it"))
    try:
        return tomllib.loads(text, parse_float=Decimal)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(_explain(path, text, str(error))) from None
    except (RecursionError, ValueError):
        raise ConfigError(finding_at(path, None, "a value is too long or nested too deeply", "shorten it")) from None


def _explain(path: Path, text: str, message: str) -> Finding:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)$", message)
    number = min(int(place[1]), len(lines)) if place and place[1] else len(lines)
    line = lines[number - 1]
    reason = message[: place.start()] if place else message
    if re.search("twice|overwrite|immutable|Duplicate", reason):
        remedy = "keep one of the two"
        if "hosts." in line:
            remedy = "give each host one table, and write hosts either as a list or as tables"
        return finding_at(path, number, f"{line.split('=')[0].strip()} is given twice", remedy)
    for pattern, cause, remedy in _TYPOS:
        if re.search(pattern, line):
            return finding_at(path, number, cause, remedy)
    remedy = "look for a missing quote, comma or bracket here or just above"
    return finding_at(path, number, f"this is not valid TOML ({reason[:1].lower()}{reason[1:]})", remedy)

"""Readers for single values. Each returns the value as the model holds it, or raises `Invalid`."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Reader = Callable[[Any], T]

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600, "d": 86400, "day": 86400}
_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
_BACKSLASH = r"put a Windows path between single quotes, as in 'C:\temp', or write it with /"


class Invalid(Exception):
    """A value was refused. `cause` continues a sentence that starts with the key."""

    def __init__(self, cause: str, remedy: str | None = None, key: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.key = cause, remedy, key


class Decimal(float):
    """Remembers its spelling, so that the argument 3.10 does not arrive as 3.1."""

    def __init__(self, typed: str) -> None:
        self.typed = typed.replace("_", "")


def show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def wrong(value: Any, expected: str) -> Invalid:
    return Invalid(f"must be {expected}, not {show(value)}")


def closest(word: str, known: list[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, known, n=1)), None)


def word(value: Any) -> str:
    """Reads an argument or a variable's value: any scalar, passed on as it was typed."""
    if isinstance(value, list | dict):
        raise Invalid(f"must be text or a number, not {show(value)}", "put it between single quotes")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Decimal):
        return value.typed
    result = value.isoformat() if hasattr(value, "isoformat") else str(value)
    if "\0" in result:
        raise Invalid("holds a NUL character, which no process can be given", "remove it")
    # "C:\temp" is valid TOML, and holds a tab. "Q:\nA:" is more likely a prompt than a path.
    if re.search(r"(^|=)([A-Za-z]:[\t\b\f\r]|[C-Fc-f]:\n[a-z])", result):
        raise Invalid(f"is {show(result)}, where the backslash was read as an escape", _BACKSLASH)
    return result


def text(value: Any) -> str:
    """Reads a name or a path: one line, not empty."""
    if not isinstance(value, str):
        raise wrong(value, "text between quotes")
    if re.search(r"[\x00-\x1f\x7f]", value):
        raise Invalid(f"is {show(value)}, which holds a control character", _BACKSLASH if "\0" not in value else None)
    if not value.strip():
        raise Invalid("is empty", "give it a value, or remove it")
    return value.strip()


def matching(pattern: str, expected: str) -> Reader[str]:
    def read(value: Any) -> str:
        result = text(word(value) if type(value) is int else value)
        if not re.fullmatch(pattern, result):
            raise wrong(value, expected)
        return result

    return read


def choice(*options: str) -> Reader[str]:
    def read(value: Any) -> str:
        typed = str(value).strip().lower().replace("_", "-")
        if typed in options:
            return typed
        near = closest(typed, list(options))
        remedy = f"did you mean {show(near)}?" if near else None
        raise Invalid(f"must be one of {', '.join(options)}, not {show(value)}", remedy)

    return read


def integer(low: int, high: int) -> Reader[int]:
    def read(value: Any) -> int:
        # The dot in 29.500 or 2.000 may separate thousands, so the only fraction that is accepted is .0.
        whole = None if isinstance(value, list | dict) else re.fullmatch(r"\+?(\d{1,18})(\.0)?", word(value).strip())
        if not whole or not low <= int(whole[1]) <= high:
            raise wrong(value, f"a whole number from {low} to {high}")
        return int(whole[1])

    return read


def duration(low: float) -> Reader[float]:
    def read(value: Any) -> float:
        typed = str(value).strip().lower()
        typed += "s" if re.fullmatch(_NUMBER, typed) else ""
        part = rf"{_NUMBER}\s*([a-z]+)\s*"
        parts = re.findall(part, typed) if re.fullmatch(f"(?:{part})+", typed) else []
        units = [_SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s")) for _, unit in parts]
        if not parts or None in units:
            raise wrong(value, 'a time such as "30s", "10m" or "1h30m"')
        seconds = sum(float(number) * (unit or 0) for (number, _), unit in zip(parts, units, strict=True))
        if not low <= seconds <= 365 * 86400:
            raise wrong(value, f"from {low:g}s to 365d")
        return seconds

    return read


def size(value: Any) -> int:
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
    result = 0
    if found:
        power = "kmgt".index(found[2]) + 1 if found[2] else 0
        result = round(float(found[1]) * (1024 if found[3] else 1000) ** power)
    if result < 1:
        raise wrong(value, 'a size such as "500MB" or "2GiB"')
    return result


def argv(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and len(value.split()) > 1:
        example = json.dumps(value.split(), ensure_ascii=False)
        raise Invalid("must be a list of words, since no shell splits it", f"write {example}")
    words = tuple(word(item) for item in (value if isinstance(value, list) else [value]))
    for item in words:
        if re.match(r"[\u2013\u2014][A-Za-z][\w-]*(=|$)", item):
            raise Invalid(f"has {show(item)}, which starts with a typographic dash", f'write "--{item[1:]}"')
    return words


def list_of(reader: Reader[T]) -> Reader[tuple[T, ...]]:
    """Makes a reader of lists, which takes a lone value as a list of one."""
    return lambda value: tuple(reader(item) for item in (value if isinstance(value, list) else [value]))


def table_of(reader: Reader[T], names: Reader[str] = text) -> Reader[dict[str, T]]:
    def read(value: Any) -> dict[str, T]:
        if not isinstance(value, dict):
            raise wrong(value, 'a table, as in { name = "value" }')
        result = {}
        for name, item in value.items():
            try:
                result[names(name)] = reader(item)
            except Invalid as error:
                raise Invalid(error.cause, error.remedy, name) from None
        return result

    return read


def passthrough(value: Any) -> Any:
    """Reads data whose schema another system checks. Only what JSON cannot hold is changed or refused."""
    if isinstance(value, dict):
        return {name: passthrough(item) for name, item in value.items()}
    if isinstance(value, list):
        return [passthrough(item) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            raise wrong(value, "a finite number")
        return float(value)
    return value if isinstance(value, int) else word(value)

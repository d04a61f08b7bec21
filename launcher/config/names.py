"""SSH destinations, and the names of hosts and jobs. A name is safe as one part of a path on every system."""

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.config.model import LOCAL
from launcher.config.values import Invalid, show, text

_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[\w.@+\\-]+)@)?"
    r"(?:\[(?P<bracketed>[\w:.%-]+)\]|(?P<ipv6>[0-9A-Fa-f]*:[0-9A-Fa-f]*:[\w:.%-]*)|(?P<host>[\w.+%/=~-]+))"
    r"(?::(?P<port>[0-9]{1,5}))?"
)
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def destination(value: Any) -> str:
    """Reads a host as `ssh` is given it, or "local"."""
    typed = text(value)
    if not typed.isascii():
        import unicodedata

        typed = unicodedata.normalize("NFKC", typed)  # an input method's full-width letters
    if typed.lower() == LOCAL:
        return LOCAL
    if re.search(r"(^|@|//)-", typed):
        raise Invalid(f"{show(typed)} starts with a dash, which ssh would take as an option", "correct the name")
    found = _DESTINATION.fullmatch(typed)
    if not found:
        remedy = "write one host as NAME or USER@NAME:PORT; options for ssh belong in ~/.ssh/config"
        raise Invalid(f"{show(typed)} is not a host", remedy)
    if found["port"] and not 0 < int(found["port"]) < 65536:
        raise Invalid(f"{show(typed)} has a port outside 1 to 65535", "correct the port")
    return typed


def job_name(value: Any) -> str:
    typed = text(str(value) if type(value) is int else value)
    if safe_name(typed) != typed:
        cause = f"must be up to 63 letters, digits, dots, dashes and underscores, not {show(typed)}"
        raise Invalid(cause, f"write {show(safe_name(typed))}")
    return typed


def safe_name(typed: str) -> str:
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", typed).strip("-.")
    if name and typed.isascii() and len(name) <= 63 and not _WINDOWS_DEVICE.match(name):
        return name
    # Letters were lost, and two names that differ only in those must still differ.
    checksum = f"{zlib.crc32(typed.encode(errors='replace')):08x}"
    return f"{name[:54].replace('.', '-')}-{checksum}".lstrip("-")


def host_names(destinations: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Names the hosts: `ml@mini2:2222` is mini2. Only those that would clash keep their user and port."""
    parts = [_parts(typed) for typed in destinations]
    used = {name.lower() for name in taken}
    variants: dict[str, set[tuple[str, str]]] = {}
    for user, host, port in parts:
        variants.setdefault(host.lower(), set()).add((user, port))
    names = []
    for user, host, port in parts:
        users, ports = (set(column) for column in zip(*variants[host.lower()], strict=True))
        stem = safe_name(" ".join(filter(None, (user if len(users) > 1 else "", host, port if len(ports) > 1 else ""))))
        name, number = stem, 1
        while name.lower() in used:
            number += 1
            name = f"{stem}-{number}"
        used.add(name.lower())
        names.append(name)
    return names


def identity(typed: str) -> tuple[str, str, str]:
    """Returns a key that is equal for two spellings of one destination."""
    user, host, port = _parts(typed)
    return user, host.lower(), port


def _parts(typed: str) -> tuple[str, str, str]:
    found = _DESTINATION.fullmatch(typed)
    if not found:
        return "", typed, ""
    return found["user"] or "", found["bracketed"] or found["ipv6"] or found["host"], found["port"] or ""

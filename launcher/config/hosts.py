"""From `hosts` and `-H` to the job's hosts, in rank order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.config import ranges
from launcher.config.model import LOCAL
from launcher.config.names import destination, host_names, identity
from launcher.config.schema import Table, read_table
from launcher.config.source import Key, Source, fold
from launcher.config.values import Invalid, show, text

_FORMS = 'write hosts = ["a", "b"], or one [hosts.NAME] table for each host'


class Entry(NamedTuple):
    """A host with its own settings only."""

    name: str
    ssh: str
    table: Table
    key: Key  # where it stands in the file; empty for a host from the command line


def listed(source: Source) -> list[Entry]:
    raw: Any = next((value for name, value in source.data.items() if fold(name) == "hosts"), [])
    if isinstance(raw, dict):
        return _from_tables(source, raw)
    items = [raw] if isinstance(raw, str) else raw
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        source.refuse(("hosts",), f"hosts must be names or tables, not {show(raw)}", _FORMS)
        return []
    found = _destinations(source, ("hosts",), items)
    return [Entry(name, ssh, {}, ("hosts",)) for name, ssh in zip(host_names(found), found, strict=True)]


def picked(source: Source, entries: Sequence[Entry], typed: Sequence[str]) -> list[Entry]:
    """The hosts that `-H` names: the file's own where it has them, else new ones."""
    wanted = _destinations(source, (), [",".join(typed)])
    by_name = {entry.name.lower(): entry for entry in entries}
    chosen = [by_name.pop(ssh.lower(), None) for ssh in wanted]
    for index, ssh in enumerate(wanted):
        same = (name for name, entry in by_name.items() if identity(entry.ssh) == identity(ssh))
        if not chosen[index] and (name := next(same, None)):
            chosen[index] = by_name.pop(name)
    new = [ssh for ssh, entry in zip(wanted, chosen, strict=True) if not entry]
    new_names = iter(host_names(new, taken=(entry.name for entry in entries)))
    return [entry or Entry(next(new_names), ssh, {}, ()) for ssh, entry in zip(wanted, chosen, strict=True)]


def _destinations(source: Source, key: Key, items: Sequence[str]) -> list[str]:
    found: list[str] = []
    seen = set()
    prefix = "host " if key else "-H: "
    for item in items:
        try:
            if not ranges.split(item):
                raise Invalid(f"{show(item)} names no host", "give a name, or remove it")
            for pattern in ranges.split(item):
                for ssh in map(destination, ranges.expand(pattern)):
                    if ssh != LOCAL and identity(ssh) in seen:
                        raise Invalid(f"{show(ssh)} is listed twice", "list it once; `procs` gives it several ranks")
                    seen.add(identity(ssh))
                    found.append(ssh)
                if _too_many(source, key, len(found)):
                    return []
        except Invalid as error:
            source.refuse(key, prefix + error.cause, error.remedy, item)
    return found


def _from_tables(source: Source, raw: dict[str, Any]) -> list[Entry]:
    found: list[tuple[str, str, Table, Key]] = []
    seen = set()
    for title, body in raw.items():
        key = ("hosts", title)
        if not isinstance(body, dict):
            source.refuse(key, f"{title!r} in [hosts] must be a host's table", _FORMS)
            continue
        table = read_table(source, key, body)
        try:
            for label, ssh in _members(title, table):
                if identity(label) in seen:
                    raise Invalid(f"{show(label)} has two tables", "keep one; `procs` gives it several ranks")
                seen.add(identity(label))
                found.append((label, ssh, table, key))
        except Invalid as error:
            source.refuse((*key, "ssh"), f"host {error.cause}", error.remedy)
        if _too_many(source, key, len(found)):
            return []
    names = host_names([label for label, *_ in found])
    return [Entry(name, ssh, table, key) for name, (_, ssh, table, key) in zip(names, found, strict=True)]


def _members(title: str, table: Table) -> list[tuple[str, str]]:
    """The label and the destination of each host that one table stands for."""
    labels = ranges.expand(text(title))
    targets = [destination(ssh) for ssh in ranges.expand(table.get("ssh", title))]
    if targets == [LOCAL]:
        targets *= len(labels)
    if len(targets) != len(labels):
        cause = f"{show(title)} stands for {len(labels)} hosts, and its ssh for {len(targets)}"
        raise Invalid(cause, "give both a range of the same length")
    if len(labels) > 1 and "address" in table and targets[0] != LOCAL:
        raise Invalid(f"{show(title)} gives several hosts one address", "set `network` instead")
    return list(zip(labels, targets, strict=True))


def _too_many(source: Source, key: Key, count: int) -> bool:
    if count > ranges.MAX_HOSTS:
        source.refuse(key, f"there are more hosts than the limit of {ranges.MAX_HOSTS}", "list fewer")
    return count > ranges.MAX_HOSTS

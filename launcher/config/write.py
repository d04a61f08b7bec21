"""A short hosts file for given hosts and a job."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import toml

from launcher.config.model import Host, Job, Program
from launcher.config.names import host_names
from launcher.config.schema import SCHEMA, Table


class _Encoder(toml.TomlEncoder):  # type: ignore[type-arg]
    """Replaces the package's string encoder, which turns C:\\x64 into an escape."""

    def dump_value(self, v: Any) -> str:
        if isinstance(v, str):
            if "\\" in v and "'" not in v and v.isprintable():
                return f"'{v}'"
            return json.dumps(v, ensure_ascii=False).replace("\x7f", "\\u007f")
        if isinstance(v, tuple | list):
            return f"[{', '.join(map(self.dump_value, v))}]"
        if isinstance(v, _Inline):
            return f"{{ {', '.join(f'{name} = {self.dump_value(item)}' for name, item in v.table.items())} }}"
        return str(super().dump_value(v))


class _Inline:
    """A table that stays on its key's line."""

    def __init__(self, table: Table) -> None:
        self.table = table


def render(hosts: Sequence[Host], job: Job | None = None) -> str:
    """Returns text that loads back as `hosts` and `job`, with nothing that is a default anyway.

    A job with an empty name is named after its folder. A host with no program of its own runs the job's.
    """
    job = job or Job(name="")
    tables = [_own_settings(host, job) for host in hosts]
    defaults = _take_shared(tables, job)
    if not any(tables) and host_names([host.ssh for host in hosts]) == [host.name for host in hosts]:
        parts: list[Table] = [{"hosts": [host.ssh for host in hosts]}]
    else:
        parts = [
            {"hosts": {host.name: _inline(({} if host.ssh == host.name else {"ssh": host.ssh}) | table)}}
            for host, table in zip(hosts, tables, strict=True)
        ]
    parts += [{name: _inline(table)} for name, table in (("defaults", defaults), ("job", _job_settings(job))) if table]
    return "\n".join(toml.dumps(part, _Encoder()) for part in parts)


def _own_settings(host: Host, job: Job) -> Table:
    table = _changed(host, Host("", ""), "name", "ssh", "program", "env")
    if host.program != Program():
        own, shared = (_changed(program, Program(), "args") for program in (host.program, job.program))
        table |= own if own != shared else {}
        table |= {"args": host.program.args} if host.program.args != job.program.args else {}
    env = {name: value for name, value in host.env.items() if job.env.get(name) != value}
    return table | ({"env": env} if env else {})


def _take_shared(tables: list[Table], job: Job) -> Table:
    """Move what all hosts agree on out of their tables."""
    first = tables[0] if tables else {}
    # [job]'s env wins over that of [defaults], so what overrides it has to stay with the hosts.
    names = [name for name in SCHEMA["defaults"] if name != "env" or not first.get("env", {}).keys() & job.env.keys()]
    shared = {name: first[name] for name in names if name in first and all(t.get(name) == first[name] for t in tables)}
    for table in tables:
        for name in shared:
            del table[name]
    return shared


def _job_settings(job: Job) -> Table:
    table = _changed(job.program, Program()) | _changed(job, Job(name=""), "program")
    return {name: table[name] for name in SCHEMA["job"] if name in table}


def _changed(record: Any, default: Any, *skipped: str) -> Table:
    return {k: value for k, value in asdict(record).items() if k not in skipped and value != getattr(default, k)}


def _inline(table: Table) -> Table:
    return {name: _Inline(value) if isinstance(value, dict) else value for name, value in table.items()}

"""From a hosts file and the command line to a `Config`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config import conflicts, hosts
from launcher.config.conflicts import PROGRAM_KEYS
from launcher.config.hosts import Entry
from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Api, Config, Host, Job, Logs, Overrides, Program, Serve, Sync, Torchrun
from launcher.config.names import safe_name
from launcher.config.schema import SCHEMA, Table, read_tables
from launcher.config.settings import is_absolute
from launcher.config.source import Source
from launcher.config.values import Invalid, show
from launcher.contract.errors import ConfigError, Finding

FILE_NAME = "hosts.toml"


def load(path: Path | None = None, overrides: Overrides = Overrides()) -> Config:  # noqa: B008 (it is frozen)
    """Read `path`, or else the nearest hosts.toml. `ConfigError` has one finding for each problem."""
    path = _locate(path, needed=not overrides.hosts)
    project = path.parent if path else _here()
    source = Source(path)
    tables, entries = read_tables(source), hosts.listed(source)
    for conflict in conflicts.in_file(tables, entries):
        source.refuse(*conflict)
    flags = _read_flags(source, overrides, project)
    if overrides.hosts:
        tables.pop("kubernetes", None)
        entries = _with_rdma_reordered(entries, hosts.picked(source, entries, overrides.hosts))
    if "nodes" in flags and "kubernetes" not in tables:
        source.refuse((), "--nodes applies only on Kubernetes", "choose hosts with -H")
    source.raise_if_refused()

    if not entries and "kubernetes" not in tables:
        source.refuse(("hosts",), "no hosts are listed", 'add hosts = ["a", "b"] at the top of the file, or pass -H')
    config = _assemble(path, project, tables, entries, flags)
    for conflict in conflicts.in_job(config, entries):
        source.refuse(*conflict)
    source.raise_if_refused()
    return config


def nearest(folder: Path) -> Path | None:
    candidates = (parent / FILE_NAME for parent in (folder, *folder.parents))
    return next((path for path in candidates if os.path.lexists(path)), None)


def _here() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise ConfigError(Finding("the current folder no longer exists", "cd into the project again")) from None


def _locate(path: Path | None, *, needed: bool) -> Path | None:
    if path:
        path = Path(os.path.expanduser(path))
        path = path / FILE_NAME if os.path.isdir(path) else path
        # The file itself may be a link to one that several projects share.
        return Path(os.path.realpath(path.parent if path.is_absolute() else _here() / path.parent)) / path.name
    found = nearest(_here())
    if found or not needed:
        return found
    remedy = "write one with `ddpctl init HOST...`, or pass -H a,b or -c FILE"
    for slip in (f"{FILE_NAME}.txt", f"{FILE_NAME}.rtf", "host.toml", "Hosts.toml"):
        if os.path.exists(slip):
            remedy = f"rename {slip} to {FILE_NAME}"
    raise ConfigError(Finding(f"there is no {FILE_NAME} in {_here()} or above it", remedy))


def _read_flags(source: Source, overrides: Overrides, project: Path) -> Table:
    """The command line's settings, checked as the file's are."""
    flags: Table = {}
    for table, name in (("defaults", "python"), ("defaults", "procs"), ("kubernetes", "nodes"), ("job", "name")):
        try:
            if (value := getattr(overrides, name)) is not None:
                flags[name] = SCHEMA[table][name].read(value)
        except Invalid as error:
            source.refuse((), f"--{name} {error.cause}", error.remedy or "correct it, or leave it out")
    if flags.get("procs") == 0:
        source.refuse((), "with --procs 0 no rank would run", "set procs = 0 in the table of the one host instead")
    if overrides.args is not None:
        flags["args"] = tuple(map(str, overrides.args))
    if any("\0" in word for word in (overrides.script or "", *flags.get("args", ()))):
        source.refuse((), "the script or an argument holds a NUL character", "remove it")
    elif overrides.script is not None:
        flags = {"args": (), **flags, "script": _in_project(source, overrides.script, project)}
    return flags


def _in_project(source: Source, script: str, project: Path) -> str:
    if is_absolute(script) and not os.path.isabs(script):
        return script
    typed = Path(os.path.abspath(script))
    # A link inside the project counts as inside, and so does the project reached through a link.
    for path in (typed, Path(os.path.realpath(typed.parent)) / typed.name):
        if project in path.parents:
            relative = path.relative_to(project).as_posix()
            return f"./{relative}" if relative.startswith("-") else relative
    if not is_absolute(script):
        remedy = "move it there, or give its absolute path on the hosts"
        source.refuse((), f"the script {show(script)} is not a file in the project, {project}", remedy)
    return script


def _with_rdma_reordered(listed: Sequence[Entry], chosen: list[Entry]) -> list[Entry]:
    """`rdma` has a place for each of the file's ranks, and -H changes which those are."""
    before, after = ([e.name for e in entries if e.table.get("procs") != 0] for entries in (listed, chosen))
    if not set(after) <= set(before):
        return chosen
    return [
        entry._replace(table=entry.table | {"rdma": tuple(rdma[before.index(name)] for name in after)})
        if (rdma := entry.table.get("rdma")) and len(rdma) == len(before)
        else entry
        for entry in chosen
    ]


def _assemble(
    path: Path | None, project: Path, tables: dict[str, Table], entries: Sequence[Entry], flags: Table
) -> Config:
    settings, defaults = tables.get("job", {}), tables.get("defaults", {})
    job = Job(
        **_without(settings, *PROGRAM_KEYS, "args", "name"),
        name=flags.get("name") or settings.get("name") or safe_name(project.name or "job"),
        program=_program(Program(), settings, flags),
    )
    serve = Serve(**tables["serve"]) if "serve" in tables and "script" not in flags else None
    api = Api(**tables["api"]) if "api" in tables else None
    torchrun = Torchrun(**tables["torchrun"]) if "torchrun" in tables else None
    cluster = _cluster(tables["kubernetes"], defaults, job, flags) if "kubernetes" in tables else None
    return Config(
        project=project,
        path=path,
        hosts=tuple(_host(entry, defaults, job, flags) for entry in entries),
        job=job,
        sync=Sync(**tables.get("sync", {})),
        logs=Logs(**tables.get("logs", {})),
        api=Api(serve.port, api_key_env=serve.api_key_env) if serve else api,
        serve=serve,
        torchrun=replace(torchrun, rendezvous="static") if torchrun and cluster else torchrun,
        kubernetes=cluster,
    )


def _host(entry: Entry, defaults: Table, job: Job, flags: Table) -> Host:
    settings = _without(defaults | entry.table, *PROGRAM_KEYS, "args", "ssh", "env")
    settings |= _only(flags, "python") if settings.get("procs") == 0 else _only(flags, "python", "procs")
    env = {**defaults.get("env", {}), **job.env, **entry.table.get("env", {})}
    return Host(entry.name, entry.ssh, _program(job.program, entry.table, flags), env=env, **settings)


def _cluster(table: Table, defaults: Table, job: Job, flags: Table) -> Kubernetes:
    settings: Table = {"code": "image" if is_absolute(job.program.script or "") else "ship"} | table | defaults
    settings |= _only(flags, "python", "procs", "nodes") | {"env": {**defaults.get("env", {}), **job.env}}
    return Kubernetes(**settings, test_nodes=flags.get("nodes", Kubernetes.test_nodes))


def _program(program: Program, *tables: Table) -> Program:
    """Each table may replace what runs, its arguments, or both."""
    for table in tables:
        what = _only(table, *PROGRAM_KEYS)
        program = replace(Program(**what) if what else program, args=table.get("args", program.args))
    return program


def _only(table: Table, *names: str) -> Table:
    return {name: table[name] for name in names if name in table}


def _without(table: Table, *names: str) -> Table:
    return {name: value for name, value in table.items() if name not in names}

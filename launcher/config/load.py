"""From a hosts file and the command line to a `Config`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config import conflicts, hosts, runtime, typed
from launcher.config.conflicts import PROGRAM_KEYS
from launcher.config.hosts import Entry
from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Api, Config, Host, Job, Logs, Overrides, Program, Serve, Sync, Torchrun
from launcher.config.names import safe_name
from launcher.config.schema import SCHEMA, Table, read_tables
from launcher.config.scripts import as_started
from launcher.config.settings import is_absolute
from launcher.config.source import Source
from launcher.config.values import Invalid
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.sharing import outermost

FILE_NAME = "hosts.toml"
_FLAGS = (
    *(("defaults", name) for name in ("python", "procs", "env", "devices")),
    ("kubernetes", "nodes"),
    ("job", "name"),
)


def load(path: Path | None = None, overrides: Overrides = Overrides()) -> Config:  # noqa: B008 (it is frozen)
    """Read `path`, or else the nearest hosts.toml. `ConfigError` has one finding for each problem."""
    path = _locate(path, needed=not overrides.hosts)
    project = path.parent if path else _here()
    source = Source(path)
    tables, entries = read_tables(source), hosts.listed(source)
    for conflict in conflicts.in_file(tables, entries):
        source.refuse(*conflict)
    scopes = [tables.get("job", {}), *(entry.table for entry in entries)]
    has_program = any(key in table for table in scopes for key in PROGRAM_KEYS)
    flags = _read_flags(source, overrides) | typed.program_flags(
        source, overrides, project, file_has_program=has_program
    )
    if "module" in flags and (folder := typed.module_folder(flags["module"], project)):
        flags["module_folder"] = folder
    if overrides.hosts:
        tables.pop("kubernetes", None)
        entries = _with_rdma_reordered(entries, hosts.picked(source, entries, overrides.hosts))
    if "nodes" in flags and "kubernetes" not in tables:
        source.refuse((), "--nodes applies only on Kubernetes", "choose hosts with -H")
    if "devices" in flags and "kubernetes" in tables:
        source.refuse((), "--devices does not apply on Kubernetes", "set `gpus` in [kubernetes]")
    for name in flags.get("env", {}).keys() & tables.get("job", {}).get("secrets", ()):
        source.refuse((), f"--env sets {name}, which is one of the job's secrets", "export it in your shell instead")
    source.raise_if_refused()

    if not entries and "kubernetes" not in tables:
        source.refuse(("hosts",), "no hosts are listed", 'add hosts = ["a", "b"] at the top of the file, or pass -H')
    config = runtime.settle(_assemble(path, project, tables, entries, flags))
    for conflict in (*runtime.conflicts(config, entries), *conflicts.in_job(config, entries)):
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


def _read_flags(source: Source, overrides: Overrides) -> Table:
    """The command line's settings, checked as the file's are."""
    flags: Table = {}
    for table, name in _FLAGS:
        try:
            if (value := getattr(overrides, name)) is not None:
                flags[name] = SCHEMA[table][name].read(value)
        except Invalid as error:
            source.refuse((), f"--{name} {error.cause}", error.remedy or "correct it, or leave it out")
    try:
        flags["shared"] = SCHEMA["job"]["shared"].read(list(overrides.share))
    except Invalid as error:
        source.refuse((), f"--share {error.cause}", error.remedy or "correct it, or leave it out")
    if flags.get("procs") == 0:
        source.refuse((), "with --procs 0 no rank would run", "set procs = 0 in the table of the one host instead")
    return flags


def _with_rdma_reordered(listed: Sequence[Entry], chosen: list[Entry]) -> list[Entry]:
    """Reorders `rdma`, which has an entry for each of the file's ranks, for the hosts that -H picked."""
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
        program=_program(project, settings, flags),
    )
    job = replace(job, shared=outermost([*job.shared, *flags["shared"]]))
    serves = "serve" in tables and not _only(flags, *PROGRAM_KEYS)
    serve = Serve(**tables["serve"], given=frozenset(tables["serve"])) if serves else None
    api = Api(**tables["api"]) if "api" in tables else None
    torchrun = Torchrun(**tables["torchrun"]) if "torchrun" in tables else None
    cluster = _cluster(tables["kubernetes"], defaults, job, flags) if "kubernetes" in tables else None
    return Config(
        project=project,
        path=path,
        hosts=tuple(
            _host(entry, defaults, job, _program(project, settings, entry.table, flags), flags) for entry in entries
        ),
        job=job,
        sync=Sync(**tables.get("sync", {}), shared=job.shared),
        logs=Logs(**tables.get("logs", {})),
        api=Api(serve.port, api_key_env=serve.api_key_env) if serve else api,
        serve=serve,
        torchrun=replace(torchrun, rendezvous="static") if torchrun and cluster else torchrun,
        kubernetes=cluster,
    )


def _host(entry: Entry, defaults: Table, job: Job, program: Program, flags: Table) -> Host:
    settings = _without(defaults | entry.table, *PROGRAM_KEYS, "args", "ssh", "env")
    settings |= _only(flags, "python") if settings.get("procs") == 0 else _only(flags, "python", "procs", "devices")
    if program.launcher:
        settings.setdefault("procs", 1)
    env = {**defaults.get("env", {}), **job.env, **entry.table.get("env", {})}
    if "devices" in flags:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    elif "CUDA_VISIBLE_DEVICES" in flags.get("env", {}):
        settings.pop("devices", None)
    return Host(entry.name, entry.ssh, program, env=_with_flags(env, flags), **settings)


def _with_flags(env: dict[str, str], flags: Table) -> dict[str, str]:
    module_path = {"PYTHONPATH": flags["module_folder"]} if "module_folder" in flags else {}
    return {**module_path, **env, **flags.get("env", {})}


def _cluster(table: Table, defaults: Table, job: Job, flags: Table) -> Kubernetes:
    settings: Table = (
        {"code": "image" if is_absolute(job.program.script or job.program.file or "") else "ship"} | table | defaults
    )
    settings |= _only(flags, "python", "procs", "nodes") | {
        "env": _with_flags({**defaults.get("env", {}), **job.env}, flags)
    }
    if job.program.launcher:
        settings.setdefault("procs", 1)
    return Kubernetes(**settings, test_nodes=flags.get("nodes", Kubernetes.test_nodes))


def _program(project: Path, *tables: Table) -> Program:
    """Merges the tables' programs. Each may replace what runs, its arguments, or both."""
    program = Program()
    for table in tables:
        what = _only(table, *PROGRAM_KEYS)
        program = replace(Program(**what) if what else program, args=table.get("args", program.args))
    return as_started(program, project)


def _only(table: Table, *names: str) -> Table:
    return {name: table[name] for name in names if name in table}


def _without(table: Table, *names: str) -> Table:
    return {name: value for name, value in table.items() if name not in names}

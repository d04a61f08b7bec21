"""Writing a project's first hosts file."""

import contextlib
import os
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.config import hosts as host_lists
from launcher.config.hostfiles import read_hostfile
from launcher.config.load import FILE_NAME
from launcher.config.model import Config, Host, Job, Program
from launcher.config.names import safe_name
from launcher.config.schema import SCHEMA
from launcher.config.source import Source
from launcher.config.values import Invalid
from launcher.config.write import render
from launcher.contract.errors import ConfigError, DdpctlError, Finding
from launcher.contract.events import Listener
from launcher.contract.prompter import Prompter
from launcher.contract.results import HostsFile
from launcher.diagnose import readings
from launcher.diagnose.checks import check_sites
from launcher.ops.context import Context
from launcher.ops.launch.survey import script_needs, survey
from launcher.plan.network import Site
from launcher.remote.fleet import Fleet

USUAL_SCRIPTS = ("train.py", "main.py")
UV_SYNC = ("uv", "sync")


@dataclass(frozen=True)
class Request:
    hosts: tuple[str, ...] = ()
    hostfile: str | os.PathLike[str] | None = None
    path: str | os.PathLike[str] | None = None
    python: str | None = None
    name: str | None = None
    check: bool = True


def init(request: Request, listener: Listener, prompter: Prompter | None = None) -> HostsFile:
    """Survey the hosts and write the file. If a host cannot be reached nothing is written, so it can be run again."""
    path = _target(request.path)
    job = _job(path.parent, _flag("job", "name", request.name) or "")
    python = _flag("defaults", "python", request.python)
    hosts = tuple(replace(host, python=python or host.python, program=job.program) for host in _hosts(request))
    sites: list[Site] = []
    if request.check:
        config = Config(path.parent, hosts, replace(job, name=job.name or safe_name(path.parent.name or "job")))
        with contextlib.closing(Fleet(hosts, prompter)) as fleet:
            job, sites = _survey(Context(config, fleet, listener), job)
    text = render(hosts, job)
    _create(path, text)
    return HostsFile(str(path), text, job.program.script, [readings.of_site(site) for site in sites])


def _target(given: str | os.PathLike[str] | None) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(given or FILE_NAME)))
    path = path / FILE_NAME if path.is_dir() and given else path
    if os.path.lexists(path):
        raise _exists(path)
    if not path.parent.is_dir():
        raise ConfigError(Finding(f"there is no folder {path.parent}", "make it first"))
    return path


def _exists(path: Path) -> ConfigError:
    return ConfigError(Finding(f"{path} exists already", "edit it, or move it away; `ddpctl doctor` checks its hosts"))


def _flag(table: str, name: str, value: str | None) -> str | None:
    try:
        return value and str(SCHEMA[table][name].read(value))
    except Invalid as error:
        raise ConfigError(Finding(f"--{name} {error.cause}", error.remedy or "correct it")) from None


def _hosts(request: Request) -> Sequence[Host]:
    if bool(request.hosts) == bool(request.hostfile):
        problem = "both hosts and --from are given" if request.hosts else "no hosts are given"
        raise ConfigError(Finding(problem, "run `ddpctl init gpu1 gpu2`, or `ddpctl init --from hostfile`"))
    if request.hostfile:
        return read_hostfile(Path(request.hostfile).expanduser())
    source = Source(None)
    entries = host_lists.picked(source, (), request.hosts)
    try:
        source.raise_if_refused()
    except ConfigError as error:
        raise ConfigError(*(f._replace(message=f.message.removeprefix("-H: ")) for f in error.findings)) from None
    return [Host(entry.name, entry.ssh) for entry in entries]


def _job(project: Path, name: str) -> Job:
    script = next((each for each in USUAL_SCRIPTS if (project / each).is_file()), None)
    job = Job(name, Program(script=script))
    return replace(job, setup=UV_SYNC) if _is_uv_project(project) else _with_requirements(job, project)


def _with_requirements(job: Job, project: Path) -> Job:
    return replace(job, setup=(), requirements="requirements.txt") if (project / "requirements.txt").is_file() else job


def _is_uv_project(project: Path) -> bool:
    try:
        settings = tomllib.loads((project / "pyproject.toml").read_text("utf-8-sig"))
    except (OSError, ValueError):
        return False
    return (project / "uv.lock").exists() or "uv" in settings.get("tool", {})


def _survey(context: Context, job: Job) -> tuple[Job, list[Site]]:
    config = context.config
    needs = {name: ("torch",) if own is None else own for name, own in script_needs(config, config.hosts).items()}
    asking = [replace(host, program=Program(command=job.setup)) for host in config.hosts]
    try:
        sites = survey(context, asking, needs)
    except DdpctlError as error:
        remedy = "correct the hosts and run it again, or pass --no-check to write the file anyway"
        raise type(error)(*error.findings, Finding("no hosts file was written", remedy)) from error
    without_uv = tuple(site.name for site in sites if job.setup and site.survey.tool is None)
    job = _with_requirements(job, config.project) if without_uv else job
    installs = bool(job.setup or job.requirements)
    findings = list(check_sites(config, sites, dict.fromkeys(needs, ()) if installs else needs))
    if without_uv and job.setup:
        findings.append(Finding("this is a uv project, but there is no uv", "install uv there", without_uv))
    context.warn([finding._replace(severity="warning") for finding in findings])
    return job, sites


def _create(path: Path, text: str) -> None:
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise _exists(path) from None
    except OSError as error:
        raise ConfigError(Finding(f"cannot write {path}: {error.strerror}", "choose another file with -c")) from None

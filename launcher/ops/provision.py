"""Giving each host the Python environment that the job asks for."""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.config.model import Host
from launcher.config.settings import is_absolute
from launcher.contract import wording
from launcher.contract.environments import Environment, Pythons, Recipe, Step
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.events import Progress
from launcher.contract.records import from_data
from launcher.diagnose.checks import Needs
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.agent import Agent


def provision(
    context: Context,
    hosts: Sequence[Host],
    needs: Needs,
    *,
    dry: bool,
    packages: Mapping[str, Sequence[str]] | None = None,
) -> Pythons:
    """Builds `requirements` and runs `setup`; if `dry`, only finds what there is.

    `packages` are for one of ddpctl's own programs, which has no project. A host with a `python` does not get them.
    """
    recipes = _recipes(context, [host for host in hosts if host.procs != 0], needs, packages, dry=dry)
    wanting = [host for host in hosts if host.name in recipes]
    if dry:
        return context.fleet.each(
            lambda host, agent: from_data(Environment, agent.call("environments.look", recipe=recipes[host.name])),
            wanting,
        )
    report = _Report(context, (None if packages else context.config.job.requirements) or "the server's packages")
    secrets = context.secrets()

    def prepare(host: Host, agent: Agent) -> Environment:
        def hear(item: Any, _: bytes) -> None:
            report.step(host.name, from_data(Step, item))

        try:
            answer = agent.call("environments.prepare", recipe=recipes[host.name], secrets=secrets, on_item=hear)
        finally:
            report.done(host.name)
        return from_data(Environment, answer)

    environments = context.fleet.each(prepare, wanting)
    report.close()
    return environments


def _recipes(
    context: Context, hosts: Sequence[Host], needs: Needs, packages: Mapping[str, Sequence[str]] | None, *, dry: bool
) -> dict[str, Recipe]:
    job, launch = context.config.job, os.urandom(8).hex()
    digest = _local_digest(context) if dry and not packages else None
    recipes = {}
    for host in hosts:
        preferred = (sys.executable,) if host.local else ()
        place = roles.workdir(context.config, host)
        recipe = Recipe(place, dict(host.env), launch, host.python, preferred, needs[host.name] or ())
        if not packages:
            recipes[host.name] = recipe._replace(file=job.requirements, digest=digest, setup=job.setup)
        elif not host.python:
            recipes[host.name] = recipe._replace(packages=tuple(packages[host.name]))
    return recipes


def _local_digest(context: Context) -> str | None:
    """Of the file that a sync would bring, since nothing is synced for a look."""
    from launcher.host.requirements import digest

    file, project = context.config.job.requirements, context.config.project
    if file is None or is_absolute(file):
        return None
    with contextlib.suppress(OSError):
        return digest(file, str(project))
    raise ConfigError(Finding(f"there is no {file} in {project}", "correct `requirements`, or remove it"))


class _Report:
    """One note for each kind of step, and a line of progress for each host."""

    def __init__(self, context: Context, source: str) -> None:
        self._context, self._source = context, source
        self._began = time.monotonic()
        self._workers: dict[str, set[str]] = {}
        self._lock = threading.Lock()

    def step(self, host: str, step: Step) -> None:
        with self._lock:
            if step.kind not in self._workers:
                setup = f"running setup: {shlex.join(self._context.config.job.setup)}"
                self._context.note(f"installing {self._source} in a new venv" if step.kind == "install" else setup)
            self._workers.setdefault(step.kind, set()).add(host)
        self._context.listener(Progress(host, 0, None, "steps", step.line))

    def done(self, host: str) -> None:
        with self._lock:
            shown = any(host in hosts for hosts in self._workers.values())
        if shown:
            self._context.listener(Progress(host, 1, 1, "steps"))

    def close(self) -> None:
        if hosts := self._workers.get("install"):
            took = wording.duration(time.monotonic() - self._began)
            self._context.note(f"installed {self._source} on {wording.counted(len(hosts), 'host')} in {took}")

"""Giving each host the Python environment that the job asks for."""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

from launcher.config.model import Host
from launcher.config.settings import is_absolute
from launcher.contract import wording
from launcher.contract.environments import Environment, Pythons, Recipe, SetupLine
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.events import Progress
from launcher.diagnose.checks import Needs
from launcher.host.agent.calls import environments
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.agent import Agent

Recipes = Mapping[str, Recipe]  # by host


def find(context: Context, hosts: Sequence[Host], recipes: Recipes) -> Pythons:
    """Find each recipe's environment, and build nothing."""
    wanting = [host for host in hosts if host.name in recipes]
    return context.fleet.each(lambda host, agent: agent.call(environments.look, recipes[host.name]), wanting)


def install(context: Context, hosts: Sequence[Host], recipes: Recipes, label: str) -> Pythons:
    """Build each recipe's environment and run its `setup`. `label` names what is installed, in the notes."""
    wanting = [host for host in hosts if host.name in recipes]
    report = _Report(context, label)
    secrets = context.secrets()

    def prepare(host: Host, agent: Agent) -> Environment:
        try:
            return agent.stream(environments.prepare, partial(report.step, host.name), recipes[host.name], secrets)
        finally:
            report.done(host.name)

    with context.fleet.outlasting_stalls(context.config.job.peer_timeout):
        prepared = context.fleet.each(prepare, wanting)
    report.close()
    return prepared


def job_recipes(context: Context, hosts: Sequence[Host], needs: Needs) -> Recipes:
    """Describe the environment of the job's `requirements` and `setup`."""
    job = context.config.job
    bare = _bare_recipes(context, hosts, needs)
    return {name: recipe._replace(file=job.requirements, setup=job.setup) for name, recipe in bare.items()}


def job_recipes_before_sync(context: Context, hosts: Sequence[Host], needs: Needs) -> Recipes:
    """Describe the same by this machine's requirements file, since a host's copy may be old or missing."""
    digest = _local_digest(context)
    return {name: recipe._replace(digest=digest) for name, recipe in job_recipes(context, hosts, needs).items()}


def package_recipes(
    context: Context, hosts: Sequence[Host], needs: Needs, packages: Mapping[str, Sequence[str]]
) -> Recipes:
    """Describe the environment of one of ddpctl's own programs. A host with a `python` does not get one."""
    bare = _bare_recipes(context, [host for host in hosts if not host.python], needs)
    return {name: recipe._replace(packages=tuple(packages[name])) for name, recipe in bare.items()}


def _bare_recipes(context: Context, hosts: Sequence[Host], needs: Needs) -> Recipes:
    launch = os.urandom(8).hex()

    def recipe(host: Host) -> Recipe:
        preferred = (sys.executable,) if host.local else ()
        workdir = roles.workdir(context.config, host)
        names = roles.gpu_names(host)
        gpus = None if names is None else tuple(names)
        bare = Recipe(workdir, dict(host.env), launch, host.python, preferred, needs[host.name] or ())
        return bare._replace(gpus=gpus, activate=host.activate, prefix=host.prefix)

    return {host.name: recipe(host) for host in hosts if host.procs != 0}


def _local_digest(context: Context) -> str | None:
    from launcher.contract.requirements import digest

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

    def step(self, host: str, step: SetupLine) -> None:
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

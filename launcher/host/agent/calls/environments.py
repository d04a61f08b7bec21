"""Building a job's venv, and running its `setup`."""

import os
import re
import shlex
from collections.abc import Mapping
from functools import cached_property
from typing import Callable, Optional

from launcher.contract import requirements
from launcher.contract.environments import Environment, Recipe, SetupLine
from launcher.contract.errors import Finding, Refused
from launcher.host.agent import builds, commands, tools, venvs
from launcher.host.agent.session import Session
from launcher.host.runs.rundir import in_use_lock, take_lock
from launcher.host.system import activation, gpus
from launcher.host.system.environment import compose


def look(session: Session, recipe: Recipe) -> Environment:
    """Reports what a launch would find, and changes nothing."""
    return _Provisioner(session, lambda step: None, recipe, {}).look()


def prepare(
    session: Session, emit: Callable[[SetupLine], None], recipe: Recipe, secrets: Mapping[str, str]
) -> Environment:
    """Builds the venv if it is missing, and runs `setup`."""
    return _Provisioner(session, emit, recipe, secrets).prepare()


class _Provisioner:
    def __init__(
        self, session: Session, emit: Callable[[SetupLine], None], recipe: Recipe, secrets: Mapping[str, str]
    ) -> None:
        self._session, self._system, self._recipe, self._secrets = session, session.system, recipe, secrets
        self._emit = emit
        self._workdir = session.folder(recipe.workdir)
        self._activated = activation.run_line(self._system, recipe.activate, self._workdir)
        self._env = compose(recipe.env, base=self._activated.variables)
        self._recipe = recipe._replace(python=recipe.python or self._activated.python)
        self._own = os.path.dirname(in_use_lock(self._workdir))
        # A list of packages has nothing to do with one project, so all jobs share its venv.
        folder = os.path.join(self._own if recipe.file else session.state, "envs")
        self._store = venvs.VenvStore(self._system, folder, f"{recipe.file or ''} {recipe.python or ''}")
        self._fetched = os.path.join(session.state, "pythons")
        self._pins = {re.split(r"[\[=<>~!; ]", spec)[0]: spec.partition("==")[2] for spec in recipe.packages}

    def look(self) -> Environment:
        recipe, python = self._recipe, None
        if recipe.file or recipe.packages:
            python = self._ready()
            if python is None:
                planned = self._system.venv_python(self._store.place(self._content(), self._base() or self._fetched))
                return Environment(planned, True, self._store.find(None) if recipe.file else None)
        return Environment(
            python, bool(recipe.setup) and commands.outcome(self._setup_stem(python)).get("findings") != []
        )

    def prepare(self) -> Environment:
        recipe, python = self._recipe, None
        if recipe.file or recipe.packages:
            python = self._ready() or self._build(self._content())
        if recipe.setup:
            self._make_folder(self._own)
            commands.once(self._session, self._setup_stem(python), recipe.launch, lambda: self._set_up(python))
        return Environment(python)

    @cached_property
    def _drivers(self) -> list[gpus.Driver]:
        return gpus.drivers(self._recipe.gpus) if "torch" in self._pins else []

    def _torch_step(self) -> list[str]:
        """Returns the installer's arguments for a torch that fits the GPUs, or none if PyPI's does."""
        tag = builds.torch_tag(self._system.family, self._drivers)
        index = self._env.get(builds.INDEX_VARIABLE, builds.INDEX).rstrip("/")
        return [f"torch=={self._pins['torch']}+{tag}", "--index-url", f"{index}/{tag}"] if tag else []

    def _content(self) -> str:
        recipe = self._recipe
        if recipe.file is None:
            return venvs.short_hash(*recipe.packages, *self._torch_step()[:1])
        try:
            return recipe.digest or requirements.digest(recipe.file, self._workdir)
        except (FileNotFoundError, IsADirectoryError):
            remedy = "correct `requirements`; if the sync leaves the file out, add it to [sync] include"
            raise Refused(Finding(f"there is no {recipe.file} in {recipe.workdir}", remedy)) from None

    def _ready(self) -> Optional[str]:
        recipe, pins, built = self._recipe, self._pins, self._store.find(self._content())
        if built or recipe.file:
            return built
        found = tools.find_python(self._system, self._workdir, self._env, recipe.preferred, list(pins))[0]
        versions = {name: version.partition("+")[0] for name, version in found.packages.items()} if found else {}
        if found and all(name in versions and pin in ("", versions[name]) for name, pin in pins.items()):
            return found.path if builds.can_use(found, self._drivers) else None
        return None

    def _base(self) -> Optional[str]:
        """Chooses the Python to make the venv from, or returns None if uv is to fetch one."""
        recipe, system = self._recipe, self._system
        if recipe.python:
            python = tools.job_python(system, self._workdir, self._env, recipe.python, (), ())[0]
            if python is None:
                message = f"python = {recipe.python} does not exist there, or does not run"
                raise Refused(Finding(message, "correct it, or remove it"))
            return python.path
        if recipe.packages and system.family == "darwin":
            builds.check_mac(system.arch(), os.uname().release)
        python = venvs.base_python(system, recipe.preferred, self._env, self._fetched)
        if python and (recipe.file or builds.has_wheels(python, system.family)):
            return python.path
        if self._uv():
            return None
        if python is None:
            raise Refused(Finding("no Python for the job was found", "install one, or set `python` to its path"))
        oldest, newest = (".".join(map(str, version)) for version in builds.PYTHONS)
        found = f"{python.path} is {python.version} for {python.machine}"
        message = f"the server's packages need a native Python from {oldest} to {newest}, and {found}"
        raise Refused(Finding(message, f"install Python {builds.PYTHON_TO_FETCH} there, or uv, which then fetches it"))

    def _uv(self) -> Optional[str]:
        return tools.find_program(self._system, "uv", self._workdir, self._env, ())

    def _fetch_base(self) -> str:
        stem = os.path.join(self._fetched, "fetch")
        os.makedirs(self._fetched, exist_ok=True)
        runner = commands.CommandRunner(
            self._session, self._emit, "install", self._fetched, f"{stem}.log", self._secrets
        )
        uv, turn = self._uv() or "uv", f"{self._recipe.launch} {self._system.family} {self._system.arch()}"
        commands.once(self._session, stem, turn, lambda: venvs.fetch_python(runner, uv, self._fetched, self._env))
        base = self._base()
        if base is None:
            message = f"the Python that uv fetched into {self._fetched} does not run, or is not native"
            raise Refused(Finding(message, f"install Python {builds.PYTHON_TO_FETCH} there"))
        return base

    def _build(self, content: str) -> str:
        recipe, base = self._recipe, self._base() or self._fetch_base()
        path = self._store.place(content, base)
        stem = os.path.join(self._store.folder, f"install-{path.rpartition('-')[2]}")
        if recipe.file:
            steps = [["-r", os.path.join(self._workdir, os.path.expanduser(recipe.file))]]
        else:  # torch comes first and alone, so that no other package is taken from PyTorch's index
            steps = [step for step in (self._torch_step(), list(recipe.packages)) if step]

        def work() -> None:
            if self._store.find(content) is None:  # another job may have built it while we waited
                cwd = self._workdir if recipe.file else self._store.folder
                runner = commands.CommandRunner(self._session, self._emit, "install", cwd, f"{stem}.log", self._secrets)
                label = recipe.file or "the server's packages"
                venvs.build(self._system, runner, path, base, steps, self._env, label)
                self._prune(content)

        self._make_folder(self._store.folder)
        commands.once(self._session, stem, f"{recipe.launch} {path}", work)
        return self._system.venv_python(path)

    def _prune(self, content: str) -> None:
        """Deletes older venvs, unless a job runs in this workdir: its ranks may still import from one."""
        descriptor = take_lock(self._system, in_use_lock(self._workdir), 0) if self._recipe.file else None
        if descriptor is not None:
            try:
                self._store.prune(content)
            finally:
                os.close(descriptor)

    def _setup_stem(self, python: Optional[str]) -> str:
        return os.path.join(self._own, f"setup-{venvs.short_hash(python or '', *self._recipe.setup)}")

    def _set_up(self, built: Optional[str]) -> None:
        recipe, system, workdir = self._recipe, self._system, self._workdir
        log = os.path.join(self._own, "setup.log")
        runner = commands.CommandRunner(self._session, self._emit, "setup", workdir, log, self._secrets)
        prefix = tools.job_prefix(system, recipe.prefix, workdir, self._env)
        argv, env = ([*prefix, *recipe.setup], self._env) if prefix else self._setup_command(built)
        if code := runner.run(argv, env):
            raise runner.failure(f"setup ({shlex.join(recipe.setup)})", code, "mend that and launch again")

    def _setup_command(self, built: Optional[str]) -> tuple[list[str], dict[str, str]]:
        recipe, system, workdir = self._recipe, self._system, self._workdir
        python = tools.job_python(system, workdir, self._env, built or recipe.python, recipe.preferred, recipe.needs)[0]
        program = tools.job_tool(system, recipe.setup[0], workdir, self._env, python.path if python else None)
        if program is None:
            remedy = "install it there, or give its absolute path in `setup`"
            raise Refused(Finding(f"setup: {recipe.setup[0]} is not on PATH, nor in any usual place", remedy))
        if not tools.is_runnable(program):
            remedy = 'chmod +x it, or name its interpreter first, as in setup = ["sh", "setup.sh"]'
            raise Refused(Finding(f"setup: {recipe.setup[0]} does not exist or is not executable", remedy))
        venv = {"VIRTUAL_ENV": os.path.dirname(os.path.dirname(built))} if built else {}
        first = [os.path.dirname(path) for path in (python and python.path, program) if path]
        base = activation.with_conda(python and activation.conda_of(python.path), self._activated.variables, workdir)
        return [program, *recipe.setup[1:]], compose({**venv, **recipe.env}, first, base=base)

    def _make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        ignore = os.path.join(self._own, ".gitignore")
        if folder.startswith(self._own) and not os.path.exists(ignore):
            with open(ignore, "w", encoding="utf-8") as file:
                file.write("*\n")

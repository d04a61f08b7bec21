"""Building a job's venv, and running its `setup`."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from launcher.contract.environments import Environment, Recipe
from launcher.contract.errors import Finding, Refused
from launcher.contract.records import from_data
from launcher.host import errands, requirements, tools, venvs
from launcher.host.environment import compose
from launcher.host.rundir import in_use_lock, take_lock
from launcher.host.session import Session


def look(session: Session, recipe: dict[str, Any]) -> Environment:
    """What a launch would find. Changes nothing."""
    return _Provisioner(session, from_data(Recipe, recipe), {}).look()


def prepare(session: Session, recipe: dict[str, Any], secrets: dict[str, str]) -> Environment:
    return _Provisioner(session, from_data(Recipe, recipe), secrets).prepare()


class _Provisioner:
    def __init__(self, session: Session, recipe: Recipe, secrets: dict[str, str]) -> None:
        self._session, self._system, self._recipe, self._secrets = session, session.system, recipe, secrets
        self._workdir, self._env = session.folder(recipe.workdir), compose(recipe.env)
        self._own = os.path.dirname(in_use_lock(self._workdir))
        # A list of packages has nothing to do with one project, so all jobs share its venv.
        folder = os.path.join(self._own if recipe.file else session.state, "envs")
        self._shelf = venvs.Shelf(self._system, folder, f"{recipe.file or ''} {recipe.python or ''}")

    def look(self) -> Environment:
        recipe, python = self._recipe, None
        if recipe.file or recipe.packages:
            content = self._content()
            python = self._ready(content)
            if python is None:
                planned = self._system.venv_python(self._shelf.place(content, self._base()))
                return Environment(planned, True, self._shelf.find(None) if recipe.file else None)
        return Environment(
            python, bool(recipe.setup) and errands.outcome(self._setup_stem(python)).get("findings") != []
        )

    def prepare(self) -> Environment:
        recipe, python = self._recipe, None
        if recipe.file or recipe.packages:
            content = self._content()
            python = self._ready(content) or self._build(content)
        if recipe.setup:
            self._make_folder(self._own)
            errands.once(self._session, self._setup_stem(python), recipe.launch, lambda: self._set_up(python))
        return Environment(python)

    def _content(self) -> str:
        recipe = self._recipe
        if recipe.file is None:
            return venvs.short_hash(*recipe.packages)
        try:
            return recipe.digest or requirements.digest(recipe.file, self._workdir)
        except (FileNotFoundError, IsADirectoryError):
            remedy = "correct `requirements`; if the sync leaves the file out, add it to [sync] include"
            raise Refused(Finding(f"there is no {recipe.file} in {recipe.workdir}", remedy)) from None

    def _ready(self, content: str) -> str | None:
        recipe, built = self._recipe, self._shelf.find(content)
        if built or recipe.file:
            return built
        pins = {re.split(r"[\[=<>~!; ]", spec)[0]: spec.partition("==")[2] for spec in recipe.packages}
        found = tools.find_python(self._system, self._workdir, self._env, recipe.preferred, list(pins))[0]
        versions = {name: version.partition("+")[0] for name, version in found.packages.items()} if found else {}
        if found and all(name in versions and pin in ("", versions[name]) for name, pin in pins.items()):
            return found.path
        return None

    def _base(self) -> str:
        given = self._recipe.python
        if given:
            python = tools.job_python(self._system, self._workdir, self._env, given, (), ())[0]
            problem = Finding(f"python = {given} does not exist there, or does not run", "correct it, or remove it")
        else:
            python = venvs.base_python(self._system, self._recipe.preferred, self._env)
            problem = Finding("no Python for the job was found", "install one, or set `python` to its path")
        if python is None:
            raise Refused(problem)
        return python.path

    def _build(self, content: str) -> str:
        recipe, base = self._recipe, self._base()
        path = self._shelf.place(content, base)
        stem = os.path.join(self._shelf.folder, f"install-{path.rpartition('-')[2]}")
        wanted = (
            ["-r", os.path.join(self._workdir, os.path.expanduser(recipe.file))] if recipe.file else recipe.packages
        )

        def work() -> None:
            if self._shelf.find(content) is None:  # another job may have built it while we waited
                cwd = self._workdir if recipe.file else self._shelf.folder
                errand = errands.Errand(self._session, "install", cwd, f"{stem}.log", self._secrets)
                label = recipe.file or "the server's packages"
                venvs.build(self._system, errand, path, base, wanted, self._env, label)
                self._prune(content)

        self._make_folder(self._shelf.folder)
        errands.once(self._session, stem, f"{recipe.launch} {path}", work)
        return self._system.venv_python(path)

    def _prune(self, content: str) -> None:
        """Not while any job runs in this workdir, since its ranks may still import from an older venv."""
        descriptor = take_lock(self._system, in_use_lock(self._workdir), 0) if self._recipe.file else None
        if descriptor is not None:
            try:
                self._shelf.prune(content)
            finally:
                os.close(descriptor)

    def _setup_stem(self, python: str | None) -> str:
        return os.path.join(self._own, f"setup-{venvs.short_hash(python or '', *self._recipe.setup)}")

    def _set_up(self, built: str | None) -> None:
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
        log = os.path.join(self._own, "setup.log")
        errand = errands.Errand(self._session, "setup", workdir, log, self._secrets)
        if code := errand.run([program, *recipe.setup[1:]], compose({**venv, **recipe.env}, first)):
            raise errand.failure(f"setup ({shlex.join(recipe.setup)})", code, "mend that and launch again")

    def _make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        ignore = os.path.join(self._own, ".gitignore")
        if folder.startswith(self._own) and not os.path.exists(ignore):
            with open(ignore, "w", encoding="utf-8") as file:
                file.write("*\n")

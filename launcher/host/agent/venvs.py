"""The venvs that ddpctl builds. One counts only once its receipt is written, which is the last step."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Python
from launcher.host.agent import builds, pythons, tools
from launcher.host.agent.commands import CommandRunner
from launcher.host.runs.rundir import names_in, write_whole
from launcher.host.system import places
from launcher.host.system.base import System

RECEIPT = "ddpctl-receipt.json"
PIP_FOR_OTHERS = (22, 3)  # the first with --python


def short_hash(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]


class VenvStore:
    """The venvs of one source. A name is `source-content-base`, as hosts that share a home may differ in the base."""

    def __init__(self, system: System, folder: str, source: str) -> None:
        self._system, self.folder, self._prefix = system, folder, f"{short_hash(source)}-"

    def find(self, content: str | None) -> str | None:
        """Returns the Python of a finished venv that works here: for that content, or else the newest."""
        prefix = self._prefix + (f"{content}-" if content else "")
        usable = [path for path in self._paths(prefix) if self._works(path)]
        newest = max(usable, key=lambda path: os.path.getmtime(os.path.join(path, RECEIPT)), default=None)
        return newest and self._system.venv_python(newest)

    def place(self, content: str, base: str) -> str:
        return os.path.join(self.folder, f"{self._prefix}{content}-{self._stamp(base)}")

    def prune(self, content: str) -> None:
        for path in self._paths(self._prefix):
            if not os.path.basename(path).startswith(f"{self._prefix}{content}-"):
                remove(path)

    def _paths(self, prefix: str) -> list[str]:
        return [os.path.join(self.folder, name) for name in names_in(self.folder) if name.startswith(prefix)]

    def _works(self, path: str) -> bool:
        try:
            with open(os.path.join(path, RECEIPT), encoding="utf-8") as file:
                receipt = json.load(file)
        except (OSError, ValueError):
            return False
        # Its scripts hold its own path, so it cannot be moved; and an upgrade of the system may replace its base.
        unmoved = receipt["path"] == path and path.endswith(self._stamp(receipt["base"]))
        return unmoved and all(map(tools.is_runnable, (receipt["base"], self._system.venv_python(path))))

    def _stamp(self, base: str) -> str:
        return short_hash(os.path.realpath(base), self._system.family, self._system.arch())


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(os.path.join(path, RECEIPT))
    shutil.rmtree(path, ignore_errors=True)


def base_python(system: System, preferred: Sequence[str], env: Mapping[str, str], fetched: str) -> Python | None:
    """Returns the first Python that torch has wheels for, or else the newest. `fetch_python` fills `fetched`."""
    inside = "python.exe" if system.family == "windows" else os.path.join("bin", "python3")
    own = [os.path.join(folder, inside) for folder in places.uv_pythons(fetched)]
    others = []
    for path in dict.fromkeys([*preferred, *system.pythons(), *own]):
        if python := pythons.describe([path], env, ())[0]:
            if builds.has_wheels(python, system.family):
                return python
            others.append(python)
    return max(others, key=lambda python: builds.numbers(python.version), default=None)


def fetch_python(runner: CommandRunner, uv: str, folder: str, env: Mapping[str, str]) -> None:
    """Has uv download a Python into `folder`, and make it known nowhere else."""
    private = {"UV_PYTHON_INSTALL_DIR": folder, "UV_PYTHON_INSTALL_BIN": "0", "UV_PYTHON_INSTALL_REGISTRY": "0"}
    if code := runner.run([uv, "python", "install", builds.PYTHON_TO_FETCH], {**env, **private}):
        version = builds.PYTHON_TO_FETCH
        raise runner.failure(f"fetching Python {version} with uv", code, f"install Python {version} there")


def build(
    system: System,
    runner: CommandRunner,
    path: str,
    base: str,
    steps: Sequence[Sequence[str]],
    env: Mapping[str, str],
    label: str,
) -> None:
    """Builds a venv. Each step is the arguments for one run of the installer, and `label` says what they bring."""
    remove(path)
    python = system.venv_python(path)
    # Packages on a PYTHONPATH would count as installed.
    env = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    try:
        uv = tools.find_program(system, "uv", path, env, [os.path.dirname(base)])
        create = [uv, "venv", "--no-project", "--python", base] if uv else [base, "-m", "venv", "--without-pip"]
        if code := runner.run([*create, path], env):
            raise runner.failure(f"making a venv from {base}", code, "install uv there, or set `python` to another")
        install = [uv, "pip", "install", "--python", python] if uv else _pip(system, runner, base, python, env)
        for wanted in steps:
            if code := runner.run([*install, *wanted], env):
                what = f"installing {label} with {'uv' if uv else 'pip'}"
                raise runner.failure(what, code, "mend that and launch again, which starts the install afresh")
        write_whole(os.path.join(path, RECEIPT), json.dumps({"path": path, "base": base}))
    except BaseException:
        remove(path)
        raise


def _pip(system: System, runner: CommandRunner, base: str, python: str, env: Mapping[str, str]) -> list[str]:
    install = ["install", "--disable-pip-version-check", "--no-input"]
    if runner.run([python, "-m", "ensurepip", "--default-pip"], env) == 0:
        return [python, "-m", "pip", *install]
    # Debian and Ubuntu pack ensurepip apart from Python, but any recent pip can install into another's venv.
    for path in dict.fromkeys([base, *system.pythons()]):
        other = pythons.describe([path], env, ["pip"])[0]
        if other and builds.numbers(other.packages.get("pip", "")) >= PIP_FOR_OTHERS:
            return [path, "-m", "pip", "--python", python, *install]
    message = f"{base} has no ensurepip, and there is neither uv nor a recent pip to fill a venv with"
    raise Refused(Finding(message, "sudo apt install python3-venv    (or, without root, install uv)"))

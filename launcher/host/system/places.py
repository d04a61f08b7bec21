"""Finding interpreters in the folders where people keep them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

CONDA_NAMES = ("miniforge3", "miniconda3", "anaconda3", "mambaforge", "micromamba", "miniconda", "conda", ".conda")
VENV_SHELVES = (".virtualenvs", ".venvs", "venvs", "envs", "Envs")


def path_folders() -> list[str]:
    """Lists PATH's absolute folders. A relative one would make the answer depend on the current folder."""
    return [folder for folder in os.get_exec_path() if os.path.isabs(folder)]


def entries(folder: str, prefix: str = "") -> list[str]:
    """Lists the paths in `folder`, the highest version first; none if it cannot be listed."""
    try:
        names = [name for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []
    names.sort()
    names.sort(key=_numbers, reverse=True)
    return [os.path.join(folder, name) for name in names]


def uv_pythons(folder: str) -> list[str]:
    """Lists the folders of uv's Pythons without its links, such as cpython-3.13-..., which Windows' sshd may refuse."""
    return [path for path in entries(folder) if os.path.basename(path).count(".") >= 2]


def home_venvs(home: str) -> list[str]:
    usual = [os.path.join(home, name) for name in (".venv", "venv", "env")]
    shelved = [folder for shelf in VENV_SHELVES for folder in entries(os.path.join(home, shelf))]
    return [folder for folder in (*usual, *entries(home), *shelved) if _is_venv(folder)]


def conda_roots(parents: Iterable[str]) -> list[str]:
    return [os.path.join(parent, name) for parent in parents for name in CONDA_NAMES]


def conda_environments(home: str, roots: Iterable[str]) -> list[str]:
    folders = [folder for root in roots for folder in (root, *entries(os.path.join(root, "envs")))]
    try:
        with open(os.path.join(home, ".conda", "environments.txt"), "rb") as registry:
            folders += [os.fsdecode(line.strip()) for line in registry]
    except OSError:
        pass
    return [folder for folder in folders if os.path.isabs(folder)]


def distinct_programs(paths: Iterable[str]) -> list[str]:
    """Keeps the first name of each interpreter that exists. A venv counts apart from the Python that it links to."""
    found: dict[str, str] = {}
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            prefix = os.path.dirname(os.path.dirname(path))
            found.setdefault(os.path.realpath(prefix if _is_venv(prefix) else path), path)
    return list(found.values())


def running_program() -> str:
    """Names this Python as a firewall knows it. A venv's, and that of a macOS framework, only start another."""
    bundle = os.path.join(sys.base_prefix, "Resources", "Python.app")
    return os.path.realpath(bundle if os.path.isdir(bundle) else getattr(sys, "_base_executable", sys.executable))


def _is_venv(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "pyvenv.cfg"))


def _numbers(name: str) -> list[int]:
    return [int(part) for part in "".join(c if c in "0123456789" else " " for c in name).split()]

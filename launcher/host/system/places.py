"""Finding interpreters in the folders where people keep them."""

from __future__ import annotations

import os
from collections.abc import Iterable

CONDA_NAMES = ("miniforge3", "miniconda3", "anaconda3", "mambaforge", "micromamba", "miniconda", "conda", ".conda")
VENV_SHELVES = (".virtualenvs", ".venvs", "venvs", "envs", "Envs")


def path_folders() -> list[str]:
    """Relative entries are left out: they would make the answer depend on the current folder."""
    return [folder for folder in os.get_exec_path() if os.path.isabs(folder)]


def entries(folder: str, prefix: str = "") -> list[str]:
    """Paths in `folder`, the highest version first; none if it cannot be listed."""
    try:
        names = [name for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []
    names.sort()
    names.sort(key=_numbers, reverse=True)
    return [os.path.join(folder, name) for name in names]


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
    """The first name of each interpreter that exists. A venv is its own, though it links to another's program."""
    found: dict[str, str] = {}
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            prefix = os.path.dirname(os.path.dirname(path))
            found.setdefault(os.path.realpath(prefix if _is_venv(prefix) else path), path)
    return list(found.values())


def _is_venv(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "pyvenv.cfg"))


def _numbers(name: str) -> list[int]:
    return [int(part) for part in "".join(c if c in "0123456789" else " " for c in name).split()]

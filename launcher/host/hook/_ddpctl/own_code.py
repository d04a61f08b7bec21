"""Makes a rank import the project's packages from its workdir, when its Python has another copy of them installed."""

from __future__ import annotations

import os
import sys

from . import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Unrelated projects share these names.
COMMON = ("tests", "test", "docs", "examples", "scripts", "tools", "benchmarks", "setup.py", "conftest.py")


def install() -> None:
    workdir = os.environ.get("DDPCTL_WORKDIR")
    if not workdir:
        return
    workdir = os.path.realpath(workdir)
    # Those of PYTHONPATH come before the standard library. Those that .pth files add come after it.
    library = os.path.dirname(os.__file__)
    for folder in sys.path[sys.path.index(library) + 1 :] if library in sys.path else ():
        is_pythons_own = folder.endswith(("-packages", "lib-dynload")) or folder in (sys.prefix, sys.base_prefix)
        if not is_pythons_own and not _is_inside(folder, workdir):
            _redirect_folder(folder, workdir)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):  # how setuptools installs a project that has no src folder
            _redirect_packages(getattr(module, "MAPPING", {}), workdir)
    if any(os.path.exists(os.path.join(workdir, name)) for name in ("pyproject.toml", "setup.py")):
        _watch_imports(workdir)


def _redirect_folder(other: str, workdir: str) -> None:
    names = _packages(other) or [name for name in _list(other) if name.endswith(".py") and name not in COMMON]
    own = _own_root(other, names, workdir)
    if own:
        sys.path.insert(sys.path.index(other), own)


def _redirect_packages(mapping: dict[str, str], workdir: str) -> None:
    for name, path in mapping.items():
        other, last = os.path.split(path)
        if last not in COMMON and os.path.isdir(path) and not _is_inside(path, workdir):
            own = _own_root(other, [last], workdir)
            mapping[name] = os.path.join(own, last) if own else path


def _own_root(other: str, names: list[str], workdir: str) -> str | None:
    """Returns the folder of the workdir that has all of these packages, unless they cannot be used from there."""
    roots = (workdir, os.path.join(workdir, "src"), os.path.join(workdir, os.path.basename(other)))
    own = next((root for root in roots if names and all(_is_code(os.path.join(root, name)) for name in names)), None)
    if own is None:
        return None
    shown = ", ".join(names[:3])
    for name in names:
        if _has_compiled_code(os.path.join(other, name)) and not _has_compiled_code(os.path.join(own, name)):
            _say(f"warning: {shown} is installed from {other}, and only that copy is compiled, so it stays in use")
            return None
    _say(f"{shown} is installed from {other}; this job uses the project's copy in {own}")
    return own


def _watch_imports(workdir: str) -> None:
    def check(module: Any) -> None:
        path = getattr(module, "__file__", None)
        if path and not _is_inside(path, workdir):
            remedy = "install the project with `pip install -e`, or uninstall it"
            _say(f"warning: {module.__name__} is imported from {os.path.dirname(path)}, not from the project; {remedy}")

    installed = [folder for folder in sys.path if folder.endswith("-packages")]
    for name in {*_packages(workdir), *_packages(os.path.join(workdir, "src"))}:
        if any(os.path.isdir(os.path.join(folder, name)) for folder in installed):
            after_import(name, check)


def _packages(folder: str) -> list[str]:
    names = (name for name in _list(folder) if name.isidentifier() and name not in COMMON)
    return [name for name in names if os.path.exists(os.path.join(folder, name, "__init__.py"))]


def _is_code(path: str) -> bool:
    return os.path.isfile(path if path.endswith(".py") else os.path.join(path, "__init__.py"))


def _has_compiled_code(folder: str) -> bool:
    return any(name.endswith((".so", ".pyd")) for _, _, names in os.walk(folder) for name in names)


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _is_inside(path: str, folder: str) -> bool:
    return os.path.join(os.path.realpath(path), "").startswith(os.path.join(folder, ""))


def _say(text: str) -> None:
    """Writes the text once for each host: not in its other ranks, and not again in children."""
    said = os.environ.get("DDPCTL_SAID", "")
    if os.environ.get("LOCAL_RANK", "0") == "0" and text not in said:
        os.environ["DDPCTL_SAID"] = said + text
        print(f"ddpctl: {text}", file=sys.stderr)

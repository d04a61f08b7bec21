"""Asking Python interpreters for their versions and packages, and remembering the answers."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple, Optional

from launcher.contract import wording
from launcher.contract.facts import Python
from launcher.contract.records import from_data
from launcher.host.runs.rundir import write_whole

PACKAGES = ("torch", "numpy", "mlx", "mlx_lm", "transformers")  # reported whether or not the job needs them
TIMEOUT = 20.0  # for one of several that are tried
LONE_TIMEOUT = 120.0  # a Python on a busy file server, or in a container, can take this long to start
# A second change within a file system's time resolution would not show, so a newer file is not relied on.
SETTLED_AFTER = 2.0
CACHE_FORMAT = 2  # answers of another format lack fields

Describe = Callable[[Sequence[str], Mapping[str, str], Sequence[str]], list[Optional[Python]]]

# Reads folder names, because importing torch takes over a second and importlib.metadata a tenth.
# It prints the files and folders that its answer depends on, an empty word, and the answer.
_DESCRIBE = """\
import os, site, sys
found, build = {}, ""
sources = [sys.executable, os.path.join(sys.prefix, "pyvenv.cfg"), getattr(site, "USER_SITE", None)] + sys.path
for folder in sys.path:
    try:
        names = os.listdir(folder) if folder else []
    except OSError:
        continue
    for name in sorted(names, key=len, reverse=True):
        stem, ending = os.path.splitext(name)
        package, _, version = stem.lower().partition("-")
        if ending == ".pth":
            sources.append(os.path.join(folder, name))
        if ending in (".dist-info", ".egg-info", ".egg-link", ""):
            if package in sys.argv[1:] or (package.startswith("nvidia_nccl") and version):
                if ending or os.path.exists(os.path.join(folder, name, "__init__.py")):
                    found.setdefault(package, version.partition("-")[0] or "unknown")
    # The folder of PyPI's CPU build for Windows is named like that of a CUDA build.
    if "torch" in names and not build:
        sources.append(os.path.join(folder, "torch", "version.py"))
        try:
            with open(sources[-1]) as file:
                settings = {line.replace(":", " ").split()[0]: line.split()[-1] for line in file if " = " in line}
            kinds = [kind for kind in ("cuda", "hip", "xpu") if settings.get(kind, "None") != "None"]
            build = kinds[0] + " " + settings[kinds[0]][1:-1] if kinds else "cpu" if "cuda" in settings else ""
        except (OSError, ValueError):
            pass
machine = os.uname()[4] if hasattr(os, "uname") else "x86_64" if "AMD64" in sys.version else "other"
words = [source for source in sources if source] + ["", sys.executable, "%d.%d.%d" % sys.version_info[:3]]
words += [build or "unknown", machine]
words += [word for pair in found.items() for word in pair]
getattr(sys.stdout, "buffer", sys.stdout).write(b"\\0DDPCTL\\0" + b"\\0".join(map(os.fsencode, words)) + b"\\0")
"""


class _Answer(NamedTuple):
    python: Python
    changed: dict[str, Optional[float]]  # when each file that it depends on last changed; None if it does not exist


def describe(paths: Sequence[str], env: Mapping[str, str], needs: Sequence[str]) -> list[Optional[Python]]:
    """Returns what each interpreter has, or None for one that does not run."""
    return [answer.python if answer else None for answer in _ask(paths, env, needs, {})]


def describe_behind(
    prefix: Sequence[str], word: str, workdir: str, env: Mapping[str, str], needs: Sequence[str], errors: dict[str, str]
) -> Optional[Python]:
    """Describes the interpreter that `word` names when it is started through `prefix`."""
    (answer,) = _ask([word], env, needs, errors, prefix, workdir if os.path.isdir(workdir) else None)
    return answer.python if answer else None


class Cache:
    """Answers from earlier launches. Each holds until its interpreter, or a folder on its `sys.path`, changes."""

    def __init__(self, path: str, machine: str, errors: Optional[dict[str, str]] = None) -> None:
        """`errors` is given the reason for each interpreter that does not answer."""
        self._path, self._machine, self._errors = path, machine, {} if errors is None else errors
        self._stored: dict[str, _Answer] = {}
        self._used: dict[str, _Answer] = {}
        with contextlib.suppress(OSError, ValueError), open(path, encoding="utf-8") as file:
            self._stored = from_data(dict[str, _Answer], json.load(file))

    def describe(self, paths: Sequence[str], env: Mapping[str, str], needs: Sequence[str]) -> list[Optional[Python]]:
        """Does what `describe` does, and starts only the interpreters that it must."""
        variables = [(name, env[name]) for name in sorted(env) if _affects_imports(name)]
        keys = {path: json.dumps([CACHE_FORMAT, self._machine, path, needs, variables]) for path in paths}
        answers = {path: self._recall(keys[path], needs) for path in paths}
        unknown = [path for path, answer in answers.items() if answer is None]
        settled = time.time() - SETTLED_AFTER
        answers.update(zip(unknown, _ask(unknown, env, needs, self._errors)))
        for path, answer in answers.items():
            # An interpreter that reports another path is a wrapper, which may choose differently the next time.
            if answer and answer.python.path == path and all((at or 0) < settled for at in answer.changed.values()):
                self._used[keys[path]] = answer
        return [answer.python if (answer := answers[path]) else None for path in paths]

    def save(self) -> None:
        """Keeps the answers that were used this time, if the file's folder exists."""
        if self._used != self._stored:
            with contextlib.suppress(OSError):
                write_whole(self._path, json.dumps(self._used))

    def _recall(self, key: str, needs: Sequence[str]) -> Optional[_Answer]:
        answer = self._stored.get(key)
        # A launch is never refused on a stored answer.
        if answer is None or not answer.python.import_path or not all(name in answer.python.packages for name in needs):
            return None
        return answer if all(_changed_at(path) == at for path, at in answer.changed.items()) else None


def _affects_imports(variable: str) -> bool:
    return variable in ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "HOME", "LD_LIBRARY_PATH")


def _changed_at(path: str) -> Optional[float]:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return max(status.st_mtime, status.st_ctime)


def _ask(
    paths: Sequence[str],
    env: Mapping[str, str],
    needs: Sequence[str],
    errors: dict[str, str],
    prefix: Sequence[str] = (),
    cwd: Optional[str] = None,
) -> list[Optional[_Answer]]:
    asked = [*PACKAGES, *(name.replace("-", "_") for name in needs)]
    started: dict[str, subprocess.Popen[bytes]] = {}
    for path in paths:
        try:
            argv, pipe = [*prefix, path, "-c", _DESCRIBE, *asked], subprocess.PIPE
            started[path] = subprocess.Popen(argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        except OSError as error:
            if os.path.lexists(path):
                errors[path] = f"cannot be started: {error.strerror}"
    answers = {}
    for path, process in started.items():
        timeout = LONE_TIMEOUT if len(paths) == 1 else TIMEOUT
        try:
            output, said = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            errors[path] = f"did not start within {wording.duration(timeout)}"
            continue
        answers[path] = _read_answer(output)
        if answers[path] is None:
            errors[path] = f"exited with code {process.returncode}{wording.quoted(said or output)}"
    return [answers.get(path) for path in paths]


def _read_answer(output: bytes) -> Optional[_Answer]:
    sources, _, answer = os.fsdecode(output.partition(b"\0DDPCTL\0")[2]).partition("\0\0")
    if not answer:
        return None
    path, version, build, machine, *pairs = answer.split("\0")[:-1]
    packages = {name.replace("_", "-"): number for name, number in zip(pairs[::2], pairs[1::2])}
    folders = tuple(filter(os.path.isdir, sources.split("\0")[3:]))  # `sys.path` follows the first three sources
    python = Python(path, version, packages, None if build == "unknown" else build, machine, folders)
    return _Answer(python, {source: _changed_at(source) for source in sources.split("\0")})

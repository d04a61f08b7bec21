"""Finding Pythons and other programs where a non-interactive PATH does not look."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from launcher.contract.facts import Python
from launcher.host.system.base import System

PACKAGES = ("torch", "numpy", "mlx", "mlx_lm", "transformers")  # reported whether or not the job needs them
AT_ONCE = 6
PATIENCE = 20.0

# Reads folder names, because importing torch takes over a second and importlib.metadata a tenth.
_DESCRIBE = """\
import os, sys
found = {}
for folder in sys.path:
    try:
        names = os.listdir(folder) if folder else []
    except OSError:
        continue
    for name in sorted(names, key=len, reverse=True):
        stem, ending = os.path.splitext(name)
        package, _, version = stem.lower().partition("-")
        if ending in (".dist-info", ".egg-info", ".egg-link", ""):
            if package in sys.argv[1:] or (package.startswith("nvidia_nccl") and version):
                if ending or os.path.exists(os.path.join(folder, name, "__init__.py")):
                    found.setdefault(package, version.partition("-")[0] or "unknown")
words = [sys.executable, "%d.%d.%d" % sys.version_info[:3]] + [word for pair in found.items() for word in pair]
getattr(sys.stdout, "buffer", sys.stdout).write(b"\\0DDPCTL\\0" + b"\\0".join(map(os.fsencode, words)) + b"\\0")
"""


def find_program(system: System, word: str, workdir: str, env: Mapping[str, str], first: Iterable[str]) -> str | None:
    """An absolute path. One that was given as a path need not exist."""
    word = os.path.expanduser(word)
    if os.path.dirname(word):
        return os.path.normpath(os.path.join(workdir, word))
    endings = ["", *os.environ.get("PATHEXT", ".EXE").split(";")] if os.name == "nt" else [""]
    own = os.path.dirname(system.venv_python(os.path.join(workdir, ".venv")))
    for folder in [*first, own, *env.get("PATH", "").split(os.pathsep), *system.tool_folders()]:
        for ending in endings:
            path = os.path.join(folder, word + ending)
            if os.path.isabs(path) and is_runnable(path):
                return path
    return None


def is_runnable(path: str) -> bool:
    if os.name == "nt":
        return os.path.isfile(path) and bool(os.path.splitext(path)[1])
    return os.path.isfile(path) and os.access(path, os.X_OK)


def describe(paths: Sequence[str], env: Mapping[str, str], needs: Sequence[str]) -> list[Python | None]:
    """What each interpreter has, or None for one that does not run."""
    asked = [*PACKAGES, *(name.replace("-", "_") for name in needs)]
    started: list[subprocess.Popen[bytes] | None] = []
    for path in paths:
        try:
            started.append(
                subprocess.Popen(
                    [path, "-c", _DESCRIBE, *asked], env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                )
            )
        except OSError:
            started.append(None)
    return [_answer(process) if process else None for process in started]


def find_python(
    system: System, workdir: str, env: Mapping[str, str], preferred: Sequence[str], needs: Sequence[str]
) -> tuple[Python | None, list[str]]:
    """The best Python, and all that were tried. The workdir's own wins if it will do; else one with torch."""
    own = [system.venv_python(os.path.join(workdir, name)) for name in (".venv", "venv")]
    own = [path for path in own if is_runnable(path)]
    tried: list[str] = []
    found: list[Python] = []

    def search(paths: Sequence[str], wanted: Sequence[str]) -> Python | None:
        paths = [path for path in dict.fromkeys(paths) if path not in tried]
        # The first is usually right, so it gets the processor to itself.
        for batch in [paths[:1], *(paths[at : at + AT_ONCE] for at in range(1, len(paths), AT_ONCE))]:
            tried.extend(batch)
            answers = [python for python in describe(batch, env, needs) if python]
            found.extend(answers)
            for python in answers:
                if all(name in python.packages for name in wanted):
                    return python
        return None

    wanted = needs or ["torch"]
    best = search(own, needs) or search(preferred, wanted) or search(system.pythons(), wanted)
    return best or max(found, key=lambda python: "torch" in python.packages, default=None), tried


def job_python(
    system: System,
    workdir: str,
    env: Mapping[str, str],
    given: str | None,
    preferred: Sequence[str],
    needs: Sequence[str],
) -> tuple[Python | None, list[str]]:
    """The one that was given, or else the best; and all that were tried."""
    if given is None:
        return find_python(system, workdir, env, preferred, needs)
    path = find_program(system, given, workdir, env, ())
    python = describe([path], env, needs)[0] if path else None
    # The path stays as given: it may be a wrapper that sets things up.
    return python._replace(path=path) if python and path else None, [path or given]


def job_tool(system: System, word: str, workdir: str, env: Mapping[str, str], python: str | None) -> str | None:
    """What the first word of a command stands for, in a job with this Python."""
    if python and word in ("python", "python3"):
        return python
    return find_program(system, word, workdir, env, [os.path.dirname(python)] if python else [])


def _answer(process: subprocess.Popen[bytes]) -> Python | None:
    try:
        output, _ = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return None
    _, marker, answer = output.partition(b"\0DDPCTL\0")
    if not marker:
        return None
    path, version, *pairs = (os.fsdecode(word) for word in answer.split(b"\0")[:-1])
    return Python(path, version, {name.replace("_", "-"): number for name, number in zip(pairs[::2], pairs[1::2])})

"""Finding Pythons and other programs where a non-interactive PATH does not look."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Python
from launcher.host.agent.pythons import Describe, describe
from launcher.host.system.base import System

AT_ONCE = 6


def find_program(system: System, word: str, workdir: str, env: Mapping[str, str], first: Iterable[str]) -> str | None:
    """Finds a program's absolute path. One that was given as a path need not exist."""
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


def find_python(
    system: System,
    workdir: str,
    env: Mapping[str, str],
    preferred: Sequence[str],
    needs: Sequence[str],
    describe: Describe = describe,
) -> tuple[Python | None, list[str]]:
    """Returns the best Python, and all that were tried. The workdir's own wins if it will do; else one with torch."""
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
    describe: Describe = describe,
) -> tuple[Python | None, list[str]]:
    """Returns the Python that was given, or else the best; and all that were tried."""
    if given is None:
        return find_python(system, workdir, env, preferred, needs, describe)
    path = find_program(system, given, workdir, env, ())
    python = describe([path], env, needs)[0] if path else None
    # The path stays as given: it may be a wrapper that sets things up.
    return python._replace(path=path) if python and path else None, [path or given]


def job_tool(system: System, word: str, workdir: str, env: Mapping[str, str], python: str | None) -> str | None:
    """Finds the program that a command's first word names, in a job with this Python."""
    if python and word in ("python", "python3"):
        return python
    return find_program(system, word, workdir, env, [os.path.dirname(python)] if python else [])


def job_prefix(system: System, words: Sequence[str], workdir: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the words of `prefix` with its program found, and `~/` written out."""
    if not words:
        return ()
    program = find_program(system, words[0], workdir, env, ())
    if program is None or not is_runnable(program):
        remedy = "install it there, load it with `activate`, or give its absolute path in `prefix`"
        raise Refused(Finding(f"prefix: {words[0]} was not found, or is not executable", remedy))
    return (program, *(os.path.expanduser(word) if word.startswith("~/") else word for word in words[1:]))

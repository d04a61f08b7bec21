"""The variables that the user's `activate` line and a conda environment give to a job."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Activation
from launcher.host.system import places
from launcher.host.system.base import System

TIMEOUT = 120.0
_MARK = "DDPCTL-VARIABLES "
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_CONDA_ON_WINDOWS = ("", r"Library\mingw-w64\bin", r"Library\usr\bin", r"Library\bin", "Scripts", "bin")

# The shell's arguments are a Python, the code that prints its variables, and what the script itself reads. They are
# copied first, because a script that is sourced can read and change them.
_BEGIN = 'ddpctl_python=$1 ddpctl_print=$2; shift 2; ddpctl_words=("$@"); set --\n'
_PRINT = '"$ddpctl_python" -I -S -c "$ddpctl_print" "$ddpctl_path"'
_PRINTER = f"import json, os, sys; print('\\n{_MARK}' + json.dumps([sys.argv[1], dict(os.environ)]))"
# `conda activate` needs a function that .bashrc defines only in a terminal.
_RUN_LINE = """\
[ -f ~/.bashrc ] && . ~/.bashrc
[ -n "${ddpctl_words[2]}" ] && [ "$(type -t conda)" != function ] && . "${ddpctl_words[2]}"
cd "${ddpctl_words[1]}"; ddpctl_path=$PATH
eval "${ddpctl_words[0]}" || exit
"""
_SOURCE_ALL = 'for ddpctl_script in "${ddpctl_words[@]}"; do . "$ddpctl_script"; done\n'


class Activated(NamedTuple):
    variables: Mapping[str, str]
    python: str | None = None  # the one that the line has put on PATH


def variables(system: System, activation: Activation, workdir: str) -> Mapping[str, str]:
    return with_conda(activation.conda, run_line(system, activation.line, workdir).variables, workdir)


def run_line(system: System, line: str | None, workdir: str) -> Activated:
    """Runs `activate` in a login shell, where `module` is defined, and returns what it leaves."""
    if line is None:
        return Activated(os.environ)
    if os.name == "nt":
        raise Refused(Finding("`activate` does not apply on Windows", "set the variables in `env`, or use `prefix`"))
    folder = workdir if os.path.isdir(workdir) else os.path.expanduser("~")
    words = [line, folder, _conda_function(system) if "conda" in line else ""]
    remedy = "correct `activate`. bash runs it in the workdir, so a file that it reads must be on the host"
    path_before, after = _in_bash(["-l"], _RUN_LINE, words, os.environ, folder, Finding(f"activate ({line})", remedy))
    added = Counter(after.get("PATH", "").split(":")) - Counter(path_before.split(":"))
    pythons = (os.path.join(folder, each, name) for each in added for name in ("python", "python3"))
    return Activated(after, next(filter(os.path.isfile, pythons), None))


def conda_of(python: str) -> str | None:
    """Returns the folder of the conda environment that this Python belongs to, if any."""
    folder = os.path.dirname(python) if os.name == "nt" else os.path.dirname(os.path.dirname(python))
    return folder if os.path.isdir(os.path.join(folder, "conda-meta")) else None


def with_conda(folder: str | None, base: Mapping[str, str], workdir: str) -> Mapping[str, str]:
    """Does what `conda activate` does, and needs no conda. On Windows it leaves out the `activate.d` scripts."""
    if folder is None or base.get("CONDA_PREFIX") == folder:
        return base
    first = [os.path.join(folder, name) for name in (_CONDA_ON_WINDOWS if os.name == "nt" else ("bin",))]
    env = {**base, "CONDA_PREFIX": folder, "CONDA_DEFAULT_ENV": os.path.basename(folder)}
    env["PATH"] = os.pathsep.join([*first, base.get("PATH", os.defpath)])
    own = [_read_json(path) for path in sorted(places.entries(os.path.join(folder, "etc", "conda", "env_vars.d")))]
    state = _read_json(os.path.join(folder, "conda-meta", "state")).get("env_vars")
    for table in [*own, state if isinstance(state, dict) else {}]:
        env.update({name: str(value) for name, value in table.items() if value != "***unset***"})
    scripts = sorted(path for path in places.entries(f"{folder}/etc/conda/activate.d") if path.endswith(".sh"))
    if not scripts or os.name == "nt":
        return env
    problem = Finding(f"activating the conda environment {folder}", "mend its etc/conda/activate.d scripts")
    return _in_bash([], _SOURCE_ALL, scripts, env, workdir if os.path.isdir(workdir) else folder, problem)[1]


def _conda_function(system: System) -> str:
    folders = [*places.path_folders(), *system.tool_folders()]
    scripts = (os.path.join(os.path.dirname(folder), "etc/profile.d/conda.sh") for folder in folders)
    return next(filter(os.path.isfile, scripts), "")


def _read_json(path: str) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError, TypeError), open(path, encoding="utf-8") as file:
        return dict(json.load(file))
    return {}


def _in_bash(
    options: Sequence[str], script: str, words: Sequence[str], env: Mapping[str, str], cwd: str, problem: Finding
) -> tuple[str, dict[str, str]]:
    """Returns the script's `ddpctl_path` and its variables. `problem` names the script, and has the remedy."""
    import tempfile

    argv = ["bash", *options, "-c", _BEGIN + script + _PRINT, "bash", sys.executable, _PRINTER, *words]
    # Not a pipe, which a daemon that the script starts would keep open.
    with tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=TIMEOUT
            )
            ending = f"exited with code {done.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"did not end within {wording.duration(TIMEOUT)}"
        except OSError as error:
            ending = f"needs bash: {error.strerror}"
        output.seek(0)
        said, _, printed = output.read().partition(_MARK.encode())
    if not printed:
        raise Refused(problem._replace(message=f"{problem.message} {ending}{wording.quoted(said)}"))
    path, found = json.loads(printed.partition(b"\n")[0])
    return path, {name: value for name, value in found.items() if name not in _OF_THE_SHELL}

"""What the words after `run` mean: which program, and which of its arguments are paths from the current folder."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from launcher.config.model import Overrides
from launcher.config.schema import SCHEMA, Table
from launcher.config.settings import is_absolute
from launcher.config.source import Source
from launcher.config.values import Invalid, show

_DATA = (".yaml", ".yml", ".json", ".toml", ".txt", ".cfg", ".ini", ".gin", ".csv", ".md", ".ipynb")
_NAMED = re.compile(r"(?P<name>[-+]{0,2}[\w.-]+=)?(?P<value>.*)", re.DOTALL)
_PROGRAM = re.compile(r"[^=]*\.(py|sh|bash)|\./[^=.]+|python[\d.]*|bash|sh|torchrun|accelerate|deepspeed|uv|make")
_PATH_OPTION = re.compile(r"(?i)[-+]{0,2}([\w.-]*[-_.])?(\w*(dir|path|file|folder|root)|data)=?")


def program_flags(source: Source, overrides: Overrides, project: Path, *, file_has_program: bool) -> Table:
    """Returns the command line's `script`, `module` or `command`, and its `args`: only those that it gives."""
    script, module = overrides.script, overrides.module
    args = None if overrides.args is None else tuple(map(str, overrides.args))
    if any("\0" in word for word in (script or "", *(args or ()))):
        source.refuse((), "the script or an argument holds a NUL character", "remove it")
        return {}
    if script is not None and module is not None:
        source.refuse((), "both a script and a module are given", "keep one of the two")
    if script is None and module is None and args and not file_has_program and not args[0].startswith("-"):
        script, args = args[0], args[1:]
    elif script is not None and (pairs := _shell_variables((script, *(args or ())))):
        options = " ".join(f"--env {shlex.quote(pair)}" for pair in pairs)
        remedy = f"write {options} before the program"
        source.refuse((), f"{pairs[0]} stands before a program, and no shell reads it", remedy)
        return {}
    elif script is not None and file_has_program and _is_assignment(script):
        args = (script, *(args or ()))
        script = None
    if script in ("python", "python3") and args:
        if args[0] == "-m" and len(args) > 1:
            script, module, args = None, args[1], args[2:]
        elif args[0].endswith(".py"):
            script, args = args[0], args[1:]

    flags: Table = {} if args is None else {"args": _from_project(args, project)}
    if module is not None:
        return {"args": (), **flags, **_module(source, module)}
    if script is None:
        return flags
    if _is_command(script):
        return {"args": (), **flags, "command": (script,)}
    if script.lower().endswith(_DATA):
        remedy = f"to pass it to the job's own program, write `ddpctl run -- {script}`"
        source.refuse((), f"{show(script)} is not a program", remedy if file_has_program else "name the script first")
    return {"args": (), **flags, "script": _in_project(source, script, project)}


def module_folder(module: str, project: Path) -> str | None:
    """Returns the current folder, as a path in the project, if it is a subfolder that holds this module."""
    top, folder = module.partition(".")[0], _subfolder(project)
    return folder if folder and (os.path.isdir(top) or os.path.isfile(f"{top}.py")) else None


def _module(source: Source, module: str) -> Table:
    try:
        return {"module": SCHEMA["job"]["module"].read(module)}
    except Invalid as error:
        source.refuse((), f"-m {error.cause}", "write it as for `python -m`, or name the file without -m")
        return {}


def _is_assignment(word: str) -> bool:
    return re.match(r"[+~]{0,2}[\w.@/-]+=", word) is not None and not os.path.exists(word)


def _shell_variables(words: Sequence[str]) -> list[str]:
    """Returns the NAME=VALUE words that lead a line such as `NGPU=4 ./train.sh`."""
    pairs = list(takewhile(re.compile(r"[A-Z_][A-Z0-9_]*=").match, words))
    return pairs if words[len(pairs) :] and _PROGRAM.fullmatch(words[len(pairs)]) else []


def _is_command(word: str) -> bool:
    """Whether the word names a program for the hosts to find, and no file here."""
    if word.startswith("-") or word.lower().endswith((".py", ".pyc", ".pyz", ".sh", ".bash", *_DATA)):
        return False
    if is_absolute(word):
        return not os.path.lexists(word) or os.path.basename(os.path.dirname(word)) in ("bin", "Scripts")
    is_here = os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
    return re.fullmatch(r"[\w.+-]+", word) is not None and not is_here


def _in_project(source: Source, script: str, project: Path) -> str:
    if is_absolute(script) and not os.path.isabs(script):
        return script
    typed = Path(os.path.abspath(script))
    # A link inside the project counts as inside, and so does the project reached through a link.
    for path in (typed, Path(os.path.realpath(typed.parent)) / typed.name):
        if project in path.parents:
            relative = path.relative_to(project).as_posix()
            return f"./{relative}" if relative.startswith("-") else relative
    if not is_absolute(script):
        remedy = "move it there, or give its absolute path on the hosts"
        source.refuse((), f"the script {show(script)} is not a file in the project, {project}", remedy)
    return script


def _subfolder(project: Path) -> str | None:
    try:
        here = Path.cwd()
    except OSError:
        return None
    return here.relative_to(project).as_posix() if project in here.parents else None


def _from_project(args: Sequence[str], project: Path) -> tuple[str, ...]:
    """Respells the paths that were typed in a subfolder, because ranks start at the top of the project."""
    folder = _subfolder(project)
    if folder is None:
        return tuple(args)
    respelled = []
    for before, word in zip(("", *args), args, strict=False):
        found = _NAMED.fullmatch(word)
        assert found
        name, value = found["name"] or "", found["value"]
        path = os.path.normpath(os.path.join(folder, value)).replace(os.sep, "/")
        option = name or (before if before.startswith("-") else "")
        if _is_path(value, option) and path.split("/")[0] != "..":
            word = name + path + ("/" if value.endswith("/") else "")
        respelled.append(word)
    return tuple(respelled)


def _is_path(value: str, option: str) -> bool:
    if not value or is_absolute(value) or value.startswith("-"):
        return False
    if _PATH_OPTION.fullmatch(option) and os.path.lexists(value):
        return True
    if "/" in value or os.sep in value:  # its folder will do, since it may name a file that the job is to write
        return os.path.lexists(value) or os.path.isdir(os.path.dirname(value))
    # A plain word such as `train` is seldom meant as the folder of that name.
    return "." in value and os.path.isfile(value)

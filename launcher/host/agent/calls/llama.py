"""Looking at this host's llama.cpp, and at its GGUF files."""

import os
import re
import subprocess
from collections.abc import Mapping
from typing import Optional

from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Activation
from launcher.contract.gguf import Gguf, read_path
from launcher.contract.llama import SERVER, WORKERS, Build, devices_in
from launcher.host.agent.session import Session
from launcher.host.agent.tools import find_program, is_runnable
from launcher.host.system import activation
from launcher.host.system.environment import compose

TIMEOUT = 120.0  # Metal compiles its kernels at the first start
_OWN_BUILD = ("~/llama.cpp/build/bin", "~/llama.cpp/build/bin/Release")


def find_build(
    session: Session, folder: Optional[str], env: dict[str, str], activate: Activation, workdir: str
) -> Optional[Build]:
    """Looks only in `folder` if that is given. Otherwise a build with an RPC worker comes before one without."""
    variables = compose(env, base=activation.variables(session.system, activate, workdir))
    places = [session.folder(each) for each in ([folder] if folder else _OWN_BUILD)]
    found = [_program_in(place, SERVER) for place in places]
    if not folder:
        found.insert(0, find_program(session.system, SERVER, workdir, variables, ()))
    server = max(filter(None, found), key=lambda path: bool(_worker_beside(path)), default=None)
    if server is None:
        return None
    version = re.search(r"^version: (.*\S)", _ask(server, "--version", variables), re.MULTILINE)
    options = dict.fromkeys(re.findall(r"--[a-z][a-z-]+", _ask(server, "--help", variables)))
    devices = devices_in(_ask(server, "--list-devices", variables)) if "--list-devices" in options else ()
    return Build(server, _worker_beside(server), version[1] if version else "unknown", tuple(options), devices)


def read_model(session: Session, path: str) -> Optional[tuple[str, Gguf]]:
    """Returns the model's folder and its headers, or None if the path is not there."""
    try:
        return read_path(session.folder(path)) if os.path.exists(session.folder(path)) else None
    except (OSError, ValueError) as error:
        raise Refused(Finding(f"cannot read {path}: {error}", "name one whole GGUF file")) from None


def _program_in(folder: str, name: str) -> Optional[str]:
    path = os.path.join(folder, f"{name}.exe" if os.name == "nt" else name)
    return path if is_runnable(path) else None


def _worker_beside(server: str) -> Optional[str]:
    return next(filter(None, (_program_in(os.path.dirname(os.path.realpath(server)), name) for name in WORKERS)), None)


def _ask(server: str, option: str, env: Mapping[str, str]) -> str:
    remedy = "install a build of llama.cpp that fits this host"
    try:
        done = subprocess.run([server, option], stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(Finding(f"{server} does not run: {error}", remedy)) from None
    if done.returncode:
        message = f"{server} {option} exited with code {done.returncode}{wording.quoted(done.stderr)}"
        raise Refused(Finding(message, remedy))
    return (done.stdout + done.stderr).decode("utf-8", "replace")

"""Running one command for `ddpctl exec`."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Activation
from launcher.host.agent import tools
from launcher.host.agent.commands import run_to_end
from launcher.host.agent.session import Session
from launcher.host.system import activation
from launcher.host.system.environment import compose

MAX_OUTPUT = 4 * 2**20


class Finished(NamedTuple):
    code: int  # 128 + N after signal N
    output: bytes
    dropped: int  # lines past MAX_OUTPUT


class _Output:
    """Whole lines of stdout and stderr together, up to a limit."""

    def __init__(self) -> None:
        self.kept = bytearray()
        self.dropped = 0

    def keep(self, lines: bytes) -> None:
        if len(self.kept) < MAX_OUTPUT:
            self.kept += lines
        else:
            self.dropped += lines.count(b"\n")


def run(
    session: Session,
    argv: Sequence[str],
    workdir: str,
    env: Mapping[str, str],
    secrets: Mapping[str, Optional[str]],
    python: Optional[str],
    activated: Activation = Activation(),  # noqa: B008 (it is frozen)
    prefix: Sequence[str] = (),
) -> Finished:
    """Runs a command to its end. A secret that is None is the host's own variable of that name, and is hidden too."""
    given = {name: os.environ.get(name) if value is None else value for name, value in secrets.items()}
    hidden = {name: value for name, value in given.items() if value is not None}
    system, folder = session.system, session.folder(workdir)
    first = [os.path.dirname(python)] if python else []
    full = compose({**env, **hidden}, first, base=activation.variables(system, activated, folder))
    is_behind_prefix = bool(prefix) and argv[0] not in ("python", "python3")
    program = argv[0] if is_behind_prefix else tools.job_tool(system, argv[0], folder, full, python)
    if program is None or not (prefix or tools.is_runnable(program)):
        remedy = "for shell syntax, run `ddpctl exec -- sh -c '...'`" if " " in argv[0] else "check its name"
        raise Refused(Finding(f"there is no program {argv[0]}", remedy))
    os.makedirs(folder, exist_ok=True)
    output = _Output()
    # The output is shown only at the end, so the clock stands still and a progress bar is not sampled every second.
    code = run_to_end(session, [*prefix, program, *argv[1:]], folder, full, hidden, output.keep, clock=lambda: 0.0)
    return Finished(128 - code if code < 0 else code, bytes(output.kept), output.dropped)

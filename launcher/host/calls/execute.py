"""Running one command for `ddpctl exec`."""

from __future__ import annotations

import os

from launcher.contract.errors import Finding, Refused
from launcher.host import tools
from launcher.host.environment import compose
from launcher.host.errands import run_to_end
from launcher.host.session import Reply, Session

MAX_OUTPUT = 4 * 2**20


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
    session: Session, argv: list[str], workdir: str, env: dict[str, str], secrets: dict[str, str], python: str | None
) -> Reply:
    system, folder = session.system, session.folder(workdir)
    first = [os.path.dirname(python)] if python else []
    full = compose({**env, **secrets}, first)
    program = tools.job_tool(system, argv[0], folder, full, python)
    if program is None or not tools.is_runnable(program):
        remedy = "for shell syntax, run `ddpctl exec -- sh -c '...'`" if " " in argv[0] else "check its name"
        raise Refused(Finding(f"there is no program {argv[0]}", remedy))
    os.makedirs(folder, exist_ok=True)
    output = _Output()
    # The output is shown only at the end, so the clock stands still and a progress bar is not sampled every second.
    code = run_to_end(session, [program, *argv[1:]], folder, full, secrets, output.keep, clock=lambda: 0.0)
    return Reply({"code": 128 - code if code < 0 else code, "dropped": output.dropped}, bytes(output.kept))

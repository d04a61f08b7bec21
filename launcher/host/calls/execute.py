"""Running one command for `ddpctl exec`."""

from __future__ import annotations

import os
import subprocess
import threading
from typing import IO

from launcher.contract.errors import Finding, Refused
from launcher.host import tools
from launcher.host.environment import compose
from launcher.host.lines import LineCutter, secret_forms
from launcher.host.session import Reply, Session
from launcher.host.sweep import end_all
from launcher.host.system.base import TAG

MAX_OUTPUT = 4 * 2**20


class _Output:
    """Whole lines of stdout and stderr together, up to a limit."""

    def __init__(self, secrets: dict[str, str]) -> None:
        self.kept = bytearray()
        self.dropped = 0
        self._secrets = secret_forms(secrets.values())

    def pump(self, pipe: IO[bytes]) -> None:
        cutter = LineCutter(self._secrets)
        while data := os.read(pipe.fileno(), 65536):
            self._keep(cutter.feed(data, 0.0))
        self._keep(cutter.finish())

    def _keep(self, lines: bytes) -> None:
        if len(self.kept) < MAX_OUTPUT:
            self.kept += lines
        else:
            self.dropped += lines.count(b"\n")


def run(
    session: Session, argv: list[str], workdir: str, env: dict[str, str], secrets: dict[str, str], python: str | None
) -> Reply:
    """The command ends with the agent, unless it has finished: what it left in the background is the user's."""
    system, folder = session.system, session.folder(workdir)
    first = [os.path.dirname(python)] if python else []
    tag = f"exec {os.urandom(8).hex()}|"
    full = compose({**env, **secrets, TAG: tag}, first)
    program = python if python and argv[0] == "python" else tools.find_program(system, argv[0], folder, full, first)
    if program is None or not tools.is_runnable(program):
        remedy = "for shell syntax, run `ddpctl exec -- sh -c '...'`" if " " in argv[0] else "check its name"
        raise Refused(Finding(f"there is no program {argv[0]}", remedy))
    os.makedirs(folder, exist_ok=True)
    process = system.spawn([program, *argv[1:]], folder, full)
    output = _Output(secrets)
    pumps = [threading.Thread(target=output.pump, args=[p], daemon=True) for p in (process.stdout, process.stderr)]
    for pump in pumps:
        pump.start()
    while process.poll() is None:
        try:
            process.wait(0.1)
        except subprocess.TimeoutExpired:
            if session.closing.is_set():
                end_all(system, lambda: system.tagged(tag), 2)
    for pump in pumps:
        pump.join(1)
    code = 128 - process.returncode if process.returncode < 0 else process.returncode
    return Reply({"code": code, "dropped": output.dropped}, bytes(output.kept))

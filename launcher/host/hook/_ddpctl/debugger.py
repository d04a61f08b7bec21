"""Makes `breakpoint()` and `pdb.set_trace()` wait for `ddpctl attach`.

They talk through files in the run's private folder, so no port is opened. With P for DDPCTL_DEBUG_FILE, a dot and a
random word: P.prompt exists while pdb waits for a command, and says where. P.command is the next command. P.reply is
JSON, with what pdb has printed since the last one and whether it waits for another.
"""

from __future__ import annotations

import os
import sys
import time

from . import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

POLL = 0.03


def install() -> None:
    if os.environ.get("DDPCTL_DEBUG_FILE") and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _break
        after_import("pdb", lambda pdb: setattr(pdb, "set_trace", _break))


def _replace(path: str, text: str) -> None:
    with open(path + ".new", "wb") as file:
        file.write(text.encode("utf-8", "replace"))
    os.replace(path + ".new", path)


class _Console:
    """Stands in for pdb's stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, prefix: str) -> None:
        self.where = ""
        self.is_attached = False
        self._prefix = prefix
        self._output: list[str] = []

    def write(self, text: str) -> int:
        self._output.append(text)
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        _replace(self._prefix + ".prompt", self.where)
        self.reply(waiting=True)
        while not os.path.exists(self._prefix + ".command"):
            time.sleep(POLL)
        with open(self._prefix + ".command", encoding="utf-8") as file:
            command = file.read()
        os.remove(self._prefix + ".command")
        os.remove(self._prefix + ".prompt")
        self.is_attached = True
        return command + "\n"

    def reply(self, waiting: bool) -> None:
        import json

        output, self._output = "".join(self._output), []
        if self.is_attached:
            _replace(self._prefix + ".reply", json.dumps({"output": output, "waiting": waiting}))
        else:
            message = f"ddpctl: rank {os.environ.get('RANK')} waits at {self.where}; `ddpctl attach` opens its debugger"
            print(message, file=sys.__stderr__, flush=True)
        self.is_attached = self.is_attached and waiting


def _break(*_: object, **__: object) -> None:
    import pdb

    console = _Console(os.environ["DDPCTL_DEBUG_FILE"] + "." + os.urandom(4).hex())

    class Debugger(pdb.Pdb):
        def preloop(self) -> None:
            frame: Any = self.curframe
            console.where = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
            super().preloop()

        def set_continue(self) -> None:
            console.reply(waiting=False)
            super().set_continue()

        def set_quit(self) -> None:
            console.reply(waiting=False)
            super().set_quit()

    streams: Any = console
    Debugger(stdin=streams, stdout=streams, nosigint=True, readrc=False).set_trace(sys._getframe(1))

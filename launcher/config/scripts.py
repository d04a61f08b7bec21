"""Reading a script to see how it must be started: by Python or by a shell, and whether it starts ranks itself."""

import os
import re
from dataclasses import replace
from pathlib import Path

from launcher.config.model import Program

MAX_READ = 2**16
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
_BINARIES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ\x90\x00")
_LAUNCHER = re.compile(
    r"(?:^|[\s/;&|(])(?:torchrun|accelerate\s+launch|-m\s+torch\.distributed\.(?:run|launch))(?:\s|$)"
)
_INTO_TEE = re.compile(r"(?<!\|)\|&?[\s\\]*tee\s")
_OWN_RENDEZVOUS = re.compile(r"--(standalone|rdzv|nnodes|node.rank|master.(addr|port))")


def as_started(program: Program, project: Path) -> Program:
    """Turns a script that is not Python into the command that runs it, and notes whether the program is a launcher."""
    script = program.script
    if script and not script.endswith(".py"):
        head = _read(project / script)
        interpreter = _interpreter(head) or (("bash",) if script.endswith((".sh", ".bash")) else ())
        if head.startswith(_BINARIES):
            program = Program(command=(script if "/" in script else f"./{script}",), args=program.args, file=script)
        elif interpreter and not any("python" in word for word in interpreter):
            program = Program(command=(*interpreter, script), args=program.args, file=script)
    if program.command and program.command[0] in _SHELLS:
        first = program.file or next(iter(_shell_scripts(program)), None)
        if first and _read(project / first).partition(b"\n")[0].endswith(b"\r"):
            program = replace(program, crlf_script=first)
    text = _shell_text(program, project)
    if _INTO_TEE.search(text) and not re.search("pipefail|PIPESTATUS", text):
        program = replace(program, hides_failure=True)
    if not _LAUNCHER.search(text):
        return program
    return replace(program, launcher="placed" if _OWN_RENDEZVOUS.search(text) else "bare")


def _read(path: Path) -> bytes:
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_READ)
    except OSError:
        return b""


def _interpreter(head: bytes) -> tuple[str, ...]:
    """Reads a `#!` line. Hosts find a shell by its name, since systems keep it in different folders."""
    words = os.fsdecode(head[2:].partition(b"\n")[0]).replace("\0", "").split() if head.startswith(b"#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = words[2:] if words[1:2] == ["-S"] else words[1:]
    elif words and os.path.basename(words[0]) in _SHELLS:
        words[0] = os.path.basename(words[0])
    return tuple(words)


def _shell_text(program: Program, project: Path) -> str:
    """The command line and the shell scripts that it names, without comments and `echo` lines."""
    if program.script:
        return ""
    files = (_read(project / file).decode("utf-8", "replace") for file in _shell_scripts(program))
    text = "\n".join([" ".join(program.words), *files])
    return re.sub(r"(?m)(?:^|[ \t])#.*$|^[ \t]*echo\b.*$", "", text)


def _shell_scripts(program: Program) -> list[str]:
    return [word for word in program.words if word.endswith((".sh", ".bash")) or word == program.file]

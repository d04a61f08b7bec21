"""Reading the exception out of the end of a rank's stderr."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.contract import victims

_GROUP_MARGIN = re.compile(r"^ +(\| ?|\+-.*)", re.MULTILINE)  # of an ExceptionGroup
_DECORATION = re.compile(r"^\[rank\d+\]: ?|\x1b\[[0-9;?]*[A-Za-z]", re.MULTILINE)
_FRAME = re.compile(r'^  File "(?P<file>.+)", line \d+')
_EXCEPTION = re.compile(r"^[A-Za-z_][\w.<>]*(: |:$|$)")
_HOOK = re.compile(r"[/\\]hook[/\\]_ddpctl[/\\]")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# The last is ddpctl's own code on a host.
_LIBRARY = re.compile(r"^.*[/\\](?:site-packages|dist-packages|lib[/\\]python3\.\d+t?|Lib|lib[/\\][0-9a-f]{20})[/\\]")
# Python's own network errors come from the script's own connections: torch raises RuntimeErrors.
_NOT_FROM_TORCH = re.compile(r"^(Connection\w*Error|BrokenPipeError|OSError|(urllib\d?|requests|botocore|httpx)\.)")


@dataclass(frozen=True)
class Raised:
    frames: tuple[tuple[str, ...], ...]  # each is its `File` line and then its source, innermost last
    message: str  # "ValueError: ...", with any further lines

    @property
    def summary(self) -> str:
        lines = self.message.splitlines()
        # A DataLoader wraps its worker's error, whose own last line says more.
        line = lines[-1] if "Original Traceback" in self.message and _EXCEPTION.match(lines[-1]) else lines[0]
        return line if len(line) <= 400 else f"{line[:400]}..."

    @property
    def is_victim(self) -> bool:
        return victims.is_victim(self.message) and not _NOT_FROM_TORCH.match(self.message)

    def last_frames(self, workdir: str, most: int = 3) -> tuple[str, ...]:
        """The innermost frames, always with the last one in the user's own code."""
        chosen = list(self.frames[-most:])
        own = [frame for frame in self.frames if not _in_library(frame[0])]
        if own and own[-1] not in chosen:
            chosen[0] = own[-1]
        return tuple(line for frame in chosen for line in (shorten(frame[0], workdir), *frame[1:2]))


def last_exception(text: str) -> Raised | None:
    """Finds the last exception in a text. Of a chain with a victim's error at only one end, it takes the first."""
    chain: list[Raised] = []
    frames: list[list[str]] = []
    message: list[str] = []
    chained = ignoring = nested = False

    def close() -> None:
        nonlocal chain, frames, message
        if message and not ignoring:
            chain = [
                *(chain if chained else []),
                Raised(tuple(tuple(f) for f in frames if not _HOOK.search(f[0])), "\n".join(message).strip()),
            ]
        frames, message = [], []

    previous = ""
    for line in _GROUP_MARGIN.sub("", _DECORATION.sub("", text)).splitlines():
        if line.startswith("Traceback (most recent call last)"):
            close()
            chained, ignoring, nested = previous.startswith(_CHAINED), previous.startswith("Exception ignored"), False
        elif message:
            nested = nested or line.startswith("Original Traceback")
            if line.startswith((*_CHAINED, "Exception ignored", "[rank", "[W", "Fatal Python")) or len(message) > 80:
                close()
            elif line.strip() and (nested or len(message) < 6):
                message.append(line)
        elif _FRAME.match(line):
            frames.append([line.strip()])
        elif frames and line.startswith("    "):
            frames[-1] += [f"  {line.strip()}"] if line.strip(" ^~") else []
        elif frames and _EXCEPTION.match(line):
            message.append(line)
        previous = line if line.strip() else previous
    close()
    if not chain:
        return None
    return chain[0] if chain[0].is_victim != chain[-1].is_victim else chain[-1]


def crash_frames(text: str, workdir: str, most: int = 3) -> tuple[str, ...]:
    """Where faulthandler says that a fatal signal struck, innermost last."""
    _, fatal, dump = text.rpartition("Fatal Python error")
    # Where it struck a thread that runs no Python, the main thread is shown, which is the last.
    thread = "Current thread" if "Current thread" in dump else "Thread 0x"
    block = dump.rpartition(thread)[2].partition("\n\n")[0] if fatal else ""
    return stack_frames(block, workdir)[-most:]


def stack_frames(block: str, workdir: str) -> tuple[str, ...]:
    """One thread of a faulthandler dump, innermost last."""
    return tuple(
        shorten(line.strip(), workdir)
        for line in reversed(block.splitlines())
        if _FRAME.match(line) and not _HOOK.search(line)
    )


def own_frame(lines: Sequence[str], workdir: str) -> str | None:
    """The last of these lines that is a frame of the user's own code."""
    own = [line.strip() for line in lines if line.strip().startswith('File "') and not _in_library(line)]
    return shorten(own[-1], workdir) if own else None


def shorten(frame: str, workdir: str) -> str:
    """Removes the parts of a path that differ from host to host."""
    before, quote, rest = frame.partition('"')
    if _LIBRARY.match(rest):
        return before + quote + _LIBRARY.sub("", rest)
    if workdir and rest.startswith((f"{workdir}/", f"{workdir}\\")):
        return before + quote + rest[len(workdir) + 1 :]
    return frame


def _in_library(frame: str) -> bool:
    path = frame.partition('"')[2]
    return bool(_LIBRARY.match(path)) or path.startswith("<frozen")

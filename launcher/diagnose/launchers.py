"""Finding the worker that failed in the stderr of a rank that runs torchrun itself."""

import re

from launcher.diagnose.tracebacks import Raised, last_exception

_OF_TORCHRUN = ("ChildFailedError", "api.SignalException")
# torch's own tag ends with a space. That of `--tee` with `--role rank` does not, and the indent must stay.
_TAG = re.compile(r'^(?:\[\w+\]:)?\[rank(\d+)\]:(?: (?! File "| {3}\S))?')
_TEE = re.compile(r"^\[(?!rank)[a-z]+\d+\]:")  # what --tee puts before a line
_FIRST_FAILURE = re.compile(r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", re.DOTALL)
_BAD_ARGUMENTS = re.compile(r"^[\w.-]+: error: .*", re.MULTILINE)  # argparse exits with no traceback
_LOG_LINE = re.compile(r"^[WEI]\d{4} [\d:.]+ .*\n", re.MULTILINE)


def is_from_torchrun(stderr: str) -> bool:
    return any(sign in stderr for sign in _OF_TORCHRUN)


def failed_worker(stderr: str) -> tuple[int | None, Raised] | None:
    """Returns the exception of the worker that is most likely the cause, with its rank where that is known."""
    streams: dict[int | None, list[str]] = {}
    for line in _LOG_LINE.sub("", stderr).splitlines():
        tag = _TAG.match(line)  # torch tags each line of a traceback, once the group has formed
        streams.setdefault(int(tag[1]) if tag else None, []).append(line[tag.end() :] if tag else _TEE.sub("", line))
    first = _FIRST_FAILURE.search(stderr)
    untagged = "\n".join(streams.pop(None, [])).partition("Root Cause")[0]
    blocks = re.split(r"(?m)^(?=Traceback \(most)", untagged)
    texts: list[tuple[int | None, str]] = [(rank, "\n".join(lines)) for rank, lines in streams.items()]
    texts += [(int(first[1]) if first else None, block) for block in reversed(blocks) if "elastic" not in block]
    found = [(rank, raised) for rank, text in texts if (raised := last_exception(text))]
    if first and not any(not raised.is_victim for _, raised in found) and int(first[1]) not in dict(found):
        code = int(first[2])
        if code == 2 and (refusal := _BAD_ARGUMENTS.search(untagged)):
            return int(first[1]), Raised((), refusal[0])
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return int(first[1]), Raised((), f"torchrun's worker {ending}")
    return min(found, key=lambda item: item[1].is_victim, default=None)

"""What was written for a shell and means something else in a job: values in `env` and `args`, and pipes."""

import re
from collections.abc import Iterable, Iterator

from launcher.config.model import Host
from launcher.contract.errors import Finding

_USUAL = ("HOME", "USER", "PWD", "SCRATCH", r"\w*PATH", r"\w+_(?:HOME|DIR|PREFIX)")
_OF_A_RANK = (r"(?:LOCAL_|NODE_)?RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "DDPCTL_OUT")


def unexpanded(hosts: Iterable[Host]) -> Iterator[Finding]:
    for host in hosts:
        for name, value in host.env.items():
            found = _variable_in(value, name)
            if not found and name.endswith("PATH") and re.search(r"(^|:)~/", value):
                found = "~"
            if found:
                line = f'export {name}="...{"$HOME" if found == "~" else found}..."'
                remedy = f"write the value out, or move it to [defaults]: activate = '{line}'"
                message = f"{name} in `env` holds {found}, and the ranks get it like that: no shell expands it"
                yield Finding(message, remedy, (host.name,), "warning")
        # A command may be a shell, which does expand its arguments.
        for word in () if host.program.command else host.program.args:
            if found := _variable_in(word, *_OF_A_RANK):
                message = f"an argument holds {found}, and the ranks get it like that: no shell expands it"
                remedy = "write the value out, or read the variable in the script"
                yield Finding(message, remedy, (host.name,), "warning")


def hidden_failures(hosts: Iterable[Host]) -> Iterator[Finding]:
    if any(host.program.hides_failure for host in hosts):
        message = "the script pipes into tee, so it exits with 0 even if the program before the pipe fails"
        yield Finding(message, "add `set -o pipefail` at its top", severity="warning")


def _variable_in(text: str, *names: str) -> str | None:
    known = "|".join([*names, *_USUAL])
    found = re.search(rf"\$\{{(?:{known})\}}|\$(?:{known})\b|%(?:{known})%", text)
    return found[0] if found else None

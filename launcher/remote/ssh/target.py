"""A destination as the user wrote it."""

import re
import shlex
from typing import NamedTuple

# Older versions of ssh put names into a ProxyCommand's shell line unchecked. These are what newer ones refuse.
_BAD_HOST = re.compile(r"""^-|[\s\x00-\x1f'`"$\\;&<>|(){},]""")
_BAD_USER = re.compile(r"""^-|[\x00-\x1f'`";&<>|(){}]|\s-|\\$""")


class Target(NamedTuple):
    host: str
    user: str | None = None
    port: int | None = None

    def arguments(self) -> list[str]:
        """The end of an ssh command line, up to the remote command."""
        return [*self._port_option(), *(["-l", self.user] if self.user else []), "--", self.host]

    def command(self, program: str) -> str:
        """A line for the user to paste."""
        return shlex.join([program, *self._port_option(), f"{self.user}@{self.host}" if self.user else self.host])

    def _port_option(self) -> list[str]:
        return ["-p", str(self.port)] if self.port else []


def parse_target(text: str) -> Target:
    """Reads [ssh://][user@]host[:port]. An IPv6 address needs brackets only before a port. Raises ValueError."""
    rest = text.removeprefix("ssh://").removesuffix("/") if text.startswith("ssh://") else text
    user, at, host = rest.rpartition("@")
    port = None
    if bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", host):
        host, port = bracketed.groups()
    elif host.count(":") == 1:
        host, port = host.split(":")
    if not host or _BAD_HOST.search(host):
        raise ValueError(f"{host!r} is not a host name")
    if at and (not user or _BAD_USER.search(user)):
        raise ValueError(f"{user!r} is not a user name")
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise ValueError(f"{port!r} is not a port number")
    return Target(host, user or None, int(port) if port else None)

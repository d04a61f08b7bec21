"""A host's settings as `ssh -G` reports them, so that Include, Match and the rest mean just what they do to ssh."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.remote.ssh.failures import ConnectFailure
from launcher.remote.ssh.target import Target

CONNECT_TIMEOUT = 7.0  # seconds; enough for the SYNs sent after 0, 1 and 3 s
LOGIN_TIMEOUT = 60.0  # once the server has answered; a hardware key may be waiting for a touch
RESOLVE_TIMEOUT = 30.0  # `Match exec` and CanonicalizeHostname can make `ssh -G` slow

_OFF = ("no", "false", "none")
# Any value but these, or none at all, is something that paramiko would ignore or get wrong.
_PLAIN_VALUES: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("proxyjump", "proxycommand", "controlpath", "bindaddress", "bindinterface"), _OFF),
    **dict.fromkeys(("certificatefile", "pkcs11provider", "gssapikeyexchange", "gssapidelegatecredentials"), _OFF),
    **dict.fromkeys(("knownhostscommand", "revokedhostkeys", "checkhostip", "verifyhostkeydns"), _OFF),
    **dict.fromkeys(("forwardagent", "setenv", "compression", "refuseconnection", "preferredauthentications"), _OFF),
    "identityagent": ("SSH_AUTH_SOCK",),
    "pubkeyauthentication": ("yes", "true"),
    "connectionattempts": ("1",),
    "requiredrsasize": ("1024",),
}


@dataclass(frozen=True)
class SshSettings:
    target: Target
    values: Mapping[str, str]
    identities: tuple[str, ...]

    def get(self, key: str) -> str | None:
        """The value, or None if it is absent or switched off."""
        value = self.values.get(key, "none")
        return None if value in _OFF else value

    @property
    def hostname(self) -> str:
        return self.values["hostname"]

    @property
    def user(self) -> str:
        return self.values["user"]

    @property
    def port(self) -> int:
        return int(self.values["port"])

    @property
    def place(self) -> str:
        proxy = self.get("proxyjump") or (self.get("proxycommand") and "its ProxyCommand")
        return f"{self.hostname} port {self.port}" + (f" (through {proxy})" if proxy else "")

    @property
    def first_hop(self) -> str:
        """Equal for the hosts whose handshakes are likely to land on the same sshd."""
        if jumps := self.get("proxyjump"):
            return jumps.split(",")[0]
        return self.get("proxycommand") or f"{self.hostname}:{self.port}"

    @property
    def connect_timeout(self) -> float:
        return float(self.get("connecttimeout") or 0) or CONNECT_TIMEOUT

    @property
    def known_as(self) -> str:
        """The host's name in known_hosts."""
        name = self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"
        return (self.get("hostkeyalias") or name).lower()

    @property
    def known_hosts_files(self) -> list[str]:
        listed = f"{self.get('userknownhostsfile') or ''} {self.get('globalknownhostsfile') or ''}"
        return [_expand(path) for path in listed.split()]

    @property
    def identity_files(self) -> list[str]:
        return [_expand(path) for path in self.identities]

    @property
    def unsupported(self) -> str | None:
        """Names a setting that paramiko cannot honour, if there is one."""
        for key, values in _PLAIN_VALUES.items():
            if self.values.get(key, values[0]) not in values:
                return key
        # ssh prints paths with their tokens unexpanded, and its lists of files with no quoting.
        for path in (*self.known_hosts_files, *self.identity_files):
            if "%" in path or "${" in path or not os.path.isabs(path):
                return f"the path {path}"
        certificates = (f"{path}-cert.pub" for path in self.identity_files)
        return next(filter(os.path.exists, certificates), None)

    def algorithms(self, key: str) -> list[str]:
        return self.values.get(key, "").split(",")


def read_settings(ssh: str, target: Target) -> SshSettings:
    try:
        done = subprocess.run(
            [ssh, "-G", "-T", *target.arguments()],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=RESOLVE_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise ConnectFailure(
            f"ssh took more than {RESOLVE_TIMEOUT:g} s to read its settings",
            "check the `Match exec` and CanonicalizeHostname lines in ~/.ssh/config",
        ) from None
    pairs = [line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines()]
    values = dict(pairs)
    if done.returncode or not {"hostname", "port", "user"} <= values.keys():
        said = "; ".join(done.stderr.decode(errors="replace").strip().splitlines()[:3])
        raise ConnectFailure(f"ssh cannot read its settings: {said}", f"get `{target.command('ssh')}` to work")
    return SshSettings(target, values, tuple(value for key, value in pairs if key == "identityfile"))


def has_own_askpass() -> bool:
    """Whether the user has told ssh to put its questions to a program."""
    return os.environ.get("SSH_ASKPASS_REQUIRE") in ("force", "prefer")


def _expand(path: str) -> str:
    if sys.platform == "win32":
        return os.path.expanduser(path.replace("__PROGRAMDATA__", os.environ.get("PROGRAMDATA", "")))
    if path.startswith("~/"):
        import pwd

        return pwd.getpwuid(os.getuid()).pw_dir + path[1:]  # ssh ignores $HOME
    return path

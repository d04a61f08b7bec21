"""Finds the cause in the messages of an ssh that ended without a session."""

import re
import shlex

from launcher.remote.ssh import failures
from launcher.remote.ssh.failures import ConnectFailure, LoginRefused
from launcher.remote.ssh.settings import SshSettings

_HANG_UP = re.compile(
    r"(kex|ssh)_exchange_identification: (Connection closed|read: |write: )"
    r"|banner exchange: .*(Broken pipe|reset by peer)"
)
_IRRELEVANT = re.compile(r"Connection (closed|reset) by |Warning: Permanently added ")


def explain(log: str, settings: SshSettings, *, could_ask: bool) -> ConnectFailure:
    """Turns ssh's messages into a cause and a remedy. Those of a jump host come first in `log`."""
    by_hand = f"`{settings.target.command('ssh')}`"
    if "REVOKED HOST KEY" in log or "revoked by file" in log:
        return ConnectFailure("the host key has been revoked", "ask the host's administrator for its new key")
    if "Host key verification failed" in log or "REMOTE HOST IDENTIFICATION HAS CHANGED" in log:
        return _host_key(log, by_hand)
    if login := re.search(r"^(?:(\S+): )?Permission denied \((.*)\)", log, re.MULTILINE):
        return _login(log, login[1], login[2], settings, could_ask)
    if "Too many authentication failures" in log:
        return LoginRefused(
            "login refused: the host hung up after too many keys or passwords",
            "name the right key for this host in ~/.ssh/config, with IdentityFile and `IdentitiesOnly yes`",
        )
    if name := re.search(r"Could not resolve hostname (\S+):", log):
        return failures.unknown_name(name[1])
    if dial := re.search(r"connect to host (\S+ port \d+): (.+)", log):
        return failures.refused(dial[1]) if "refused" in dial[2] else failures.no_route(dial[1], dial[2])
    if forward := re.search(r"open failed: (.+)", log):
        return ConnectFailure(
            f"the jump host cannot connect to {settings.place}: {forward[1]}",
            "check that the host is on, that the jump host knows that name, and that its sshd allows TCP forwarding",
        )
    if "timed out during banner exchange" in log:
        return failures.silent(settings.place, settings.connect_timeout)
    said = [line for line in map(str.strip, log.splitlines()) if line]
    telling = [line for line in said if not _HANG_UP.match(line) and not _IRRELEVANT.match(line)]
    if not telling and _HANG_UP.search(log):
        return failures.dropped(settings.place)
    return ConnectFailure(
        f"ssh failed: {'; '.join((telling or said)[-3:]) or 'it gave no reason'}", f"get {by_hand} to work"
    )


def _host_key(log: str, by_hand: str) -> ConnectFailure:
    if changed := re.search(r"[Hh]ost key for (\S+) has changed", log):
        stored = re.search(r"Offending \S+ key in (.+):\d+", log)
        forget = shlex.join(["ssh-keygen", *(["-f", stored[1]] if stored else []), "-R", changed[1]])
        return ConnectFailure(
            f"the host key of {changed[1]} has changed: the host was reinstalled, or another machine is answering",
            f"if you know why it changed, run `{forget}` and then {by_hand}",
        )
    if "HAS CHANGED" in log:
        return ConnectFailure("the host key has changed", f"run {by_hand} and read its warning")
    return ConnectFailure("the host key is not known", f"run {by_hand} once, check the fingerprint and accept it")


def _login(log: str, account: str | None, methods: str, settings: SshSettings, could_ask: bool) -> LoginRefused:
    refusal = failures.login_refused(settings.target, account, methods, could_ask=could_ask)
    if exposed := re.search(r'Load key "(.+)": bad permissions', log):
        cause = f"{refusal.cause}; ssh ignores {exposed[1]}, which others can read"
        return LoginRefused(cause, f"run `chmod 600 {shlex.quote(exposed[1])}`", account)
    if _HANG_UP.search(log):  # so the host itself was never reached
        remedy = "check the user name on the jump host, and install your key there with `ssh-copy-id`"
        return LoginRefused(f"at the jump host, {refusal.cause}", remedy, account)
    return refusal

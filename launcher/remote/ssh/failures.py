"""Why a connection failed, and what to do about it."""

import re
import shlex

from launcher.remote.ssh.target import Target


class Failure(Exception):
    def __init__(self, cause: str, remedy: str | None) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


class Silent(Failure):
    """Nothing came back in time."""


class Dropped(Failure):
    """The server hung up before it greeted us, as sshd does when it is over MaxStartups. Worth another try."""


class LoginRefused(Failure):
    """The server accepted none of our keys or passwords."""


class NeedsSystemSsh(Exception):
    """paramiko did not get in, but ssh may. If it does not either, its verdict is the one to report."""


def cancelled() -> Failure:
    return Failure("the connection was cancelled", None)


def unknown_name(hostname: str) -> Failure:
    return Failure(
        f"the name {hostname} does not resolve",
        "check its spelling, use the host's IP address, or give it a HostName in ~/.ssh/config",
    )


def refused(place: str) -> Failure:
    return Failure(
        f"{place} refused the connection",
        "start sshd on the host (on a Mac, turn on Remote Login), or give its port as host:port",
    )


def no_route(place: str, reason: str) -> Failure:
    return Failure(f"cannot reach {place}: {reason}", "check that the host is on, and on this machine's network or VPN")


def silent(place: str, seconds: float) -> Silent:
    return Silent(
        f"no answer from {place} within {seconds:g} s",
        "check that the host is on and that no firewall drops SSH; if it is only slow, "
        "raise ConnectTimeout in ~/.ssh/config",
    )


def dropped(place: str) -> Dropped:
    return Dropped(
        f"{place} closed the connection before SSH began",
        "check that sshd listens there, and that neither its MaxStartups nor a ban list turns this machine away",
    )


def explain(log: str, target: Target, place: str, *, could_ask: bool) -> Failure:
    """The failure in the messages of an ssh that ended without a session. `place` is where it dialled.

    A jump host's messages are in `log` too, and the outer ssh then adds that the connection closed. So the
    specific causes are tried first.
    """
    by_hand = f"`{target.command('ssh')}`"
    if "REVOKED HOST KEY" in log or "revoked by file" in log:
        return Failure("the host key has been revoked", "ask the host's administrator for its new key")
    if "Host key verification failed" in log:
        return _host_key_failure(log, by_hand)
    if login := re.search(r"^(?:(\S+): )?Permission denied \((.*)\)", log, re.MULTILINE):
        return _login_failure(log, login[1], login[2], target, could_ask)
    if "Too many authentication failures" in log:
        return LoginRefused(
            "login refused: the host hung up after too many keys or passwords",
            "name the right key for this host in ~/.ssh/config, with IdentityFile and `IdentitiesOnly yes`",
        )
    if name := re.search(r"Could not resolve hostname (\S+):", log):
        return unknown_name(name[1])
    if dial := re.search(r"connect to host (\S+ port \d+): (.+)", log):
        return refused(dial[1]) if "refused" in dial[2] else no_route(dial[1], dial[2].strip())
    if forward := re.search(r"open failed: (.+)", log):
        return Failure(
            f"the jump host cannot connect to {place}: {forward[1].strip()}",
            "check that the host is on, that the jump host knows that name, and that its sshd allows TCP forwarding",
        )
    if "timed out during banner exchange" in log:
        return Silent(f"no answer from {place} within ConnectTimeout", silent(place, 0).remedy)
    said = [line for line in map(str.strip, log.splitlines()) if line]
    hang_up = re.compile(r"(kex|ssh)_exchange_identification: (Connection closed|read: )|Connection (closed|reset) by")
    other = [line for line in said if not hang_up.match(line) and not line.startswith("Warning: Permanently added")]
    if not other and "_exchange_identification" in log:
        return dropped(place)
    return Failure(f"ssh failed: {'; '.join((other or said)[-3:]) or 'it gave no reason'}", f"get {by_hand} to work")


def _host_key_failure(log: str, by_hand: str) -> Failure:
    if changed := re.search(r"Host key for (\S+) has changed", log):
        stored = re.search(r"Offending \S+ key in (.+):\d+", log)
        forget = shlex.join(["ssh-keygen", *(["-f", stored[1]] if stored else []), "-R", changed[1]])
        return Failure(
            f"the host key of {changed[1]} has changed: the host was reinstalled, or another machine is answering",
            f"if you know why it changed, run `{forget}` and then {by_hand}",
        )
    return Failure("the host key is not known", f"run {by_hand} once, check the fingerprint and accept it")


def _login_failure(log: str, account: str | None, methods: str, target: Target, could_ask: bool) -> LoginRefused:
    cause = f"login refused{f' for {account}' if account else ''} (the host accepts: {methods.replace(',', ', ')})"
    if exposed := re.search(r'Load key "(.+)": bad permissions', log):
        return LoginRefused(
            f"{cause}; ssh ignores {exposed[1]}, which others can read", f"run `chmod 600 {shlex.quote(exposed[1])}`"
        )
    remedy = f"check the user name, and install your key with `{target.command('ssh-copy-id')}`"
    if not could_ask:
        remedy += "; with no terminal to ask on, a key that has a passphrase must be loaded with `ssh-add`"
    return LoginRefused(cause, remedy)

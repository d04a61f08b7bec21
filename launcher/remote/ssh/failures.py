"""Why a connection failed, and what to do about it."""

from launcher.remote.ssh.target import Target


class ConnectFailure(Exception):
    def __init__(self, cause: str, remedy: str | None) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


class Silent(ConnectFailure):
    """Nothing came back in time."""


class Dropped(ConnectFailure):
    """The server hung up before it greeted us, as sshd does when it is over MaxStartups. Worth another try."""


class LoginRefused(ConnectFailure):
    """The server accepted none of our keys or passwords."""

    def __init__(self, cause: str, remedy: str | None, account: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.account = account  # user@host, if known


class NeedsSystemSsh(Exception):
    """paramiko did not get in, but ssh may. If it does not either, its verdict is the one to report."""


def cancelled() -> ConnectFailure:
    return ConnectFailure("the connection was cancelled", None)


def unknown_name(hostname: str) -> ConnectFailure:
    return ConnectFailure(
        f"the name {hostname} does not resolve",
        "check its spelling, use the host's IP address, or give it a HostName in ~/.ssh/config",
    )


def refused(place: str) -> ConnectFailure:
    return ConnectFailure(
        f"{place} refused the connection",
        "start sshd on the host (on a Mac, turn on Remote Login), or give its port as host:port",
    )


def no_route(place: str, reason: str) -> ConnectFailure:
    return ConnectFailure(
        f"cannot reach {place}: {reason}", "check that the host is on, and on this machine's network or VPN"
    )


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


def login_refused(target: Target, account: str | None, methods: str, *, could_ask: bool) -> LoginRefused:
    remedy = f"check the user name, and install your key with `{target.command('ssh-copy-id')}`"
    if not could_ask:
        remedy += "; with no terminal to ask on, a key that has a passphrase must be loaded with `ssh-add`"
    whose = f" for {account}" if account else ""
    return LoginRefused(f"login refused{whose} (the host accepts: {methods.replace(',', ', ')})", remedy, account)

"""Connections through the system's ssh, for all that paramiko would get wrong."""

import contextlib
import logging
import os
import re
import sys
import threading
import time

from launcher.remote.process import ProcessChannel
from launcher.remote.ssh import failures
from launcher.remote.ssh.answers import Answers, Login
from launcher.remote.ssh.askpass import Askpass
from launcher.remote.ssh.explain import explain
from launcher.remote.ssh.settings import LOGIN_TIMEOUT, SshSettings, has_own_askpass
from launcher.remote.ssh.target import Target

log = logging.getLogger(__name__)

# ssh shows its progress only in its debug log. The second forms are those of a ControlMaster's client.
# The log shares stderr with the command and any proxy, so its lines may begin in the middle of theirs.
_GREETED = re.compile(r"debug1: Remote protocol version")
_STARTED = re.compile(r"debug1: (Sending command|mux_client_request_session: master session id)")
_CHATTER = re.compile(
    r"(debug\d: |Killed by signal |^(OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second: )).*\n?",
    re.MULTILINE,
)
# The steps that go into our own debug log. Other lines may hold the values of variables, or a proxy's command line.
_STEPS = re.compile(
    r"(?:Connecting to|Connection established|Remote protocol version|Server host key:|Host '|Authentications that can"
    r"|Next authentication method|Offering public key|Server accepts key|Authenticated to|mux_client_request_session)"
    r"[^\r\n]*"
)
LOG_LIMIT = 1 << 20
PROXY_ALLOWANCE = 3.0  # seconds for each further login that comes before the host's greeting
# What suits the user's interactive logins, but would break a byte stream or clash between hosts.
_ALWAYS = ("LogLevel=DEBUG1", "ClearAllForwardings=yes", "PermitLocalCommand=no", "VisualHostKey=no")
# Older versions refuse these, so each is passed only if `ssh -G` printed it.
_IF_KNOWN = {"remotecommand": "none", "sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}


class SshChannel(ProcessChannel):
    def error_text(self, limit: int = 8192) -> str:
        return _CHATTER.sub("", super().error_text(LOG_LIMIT))[-limit:].replace("\r\n", "\n")

    def log(self) -> str:
        """Returns the start of ssh's stderr. The command's own follows in the same file, and may be very long."""
        return self._errors(LOG_LIMIT, last=False).decode(errors="replace")


class SystemSsh:
    def __init__(self, program: str, answers: Answers | None, closed: threading.Event) -> None:
        self._program, self._closed = program, closed
        self._own_askpass = has_own_askpass()
        self._askpass = Askpass(answers) if answers and sys.platform != "win32" else None
        self._spawning = threading.Lock()  # a spawn needs five descriptors for a moment

    def open(self, settings: SshSettings, command: str) -> SshChannel:
        argv = [self._program, "-T", "-x", *self._options(settings), *settings.target.arguments(), command]
        with self._asking(settings.target) as (login, variables):
            with self._spawning:
                channel = SshChannel(argv, {**os.environ, **variables}, grace=0.1)
            try:
                self._await_session(channel, settings, login)
            except BaseException:
                _log_steps(settings, channel)
                channel.close()
                raise
        _log_steps(settings, channel)
        return channel

    def close(self) -> None:
        if self._askpass:
            self._askpass.close()

    def _options(self, settings: SshSettings) -> list[str]:
        options = [*_ALWAYS, *(f"{key}={value}" for key, value in _IF_KNOWN.items() if key in settings.values)]
        if not self._askpass and not self._own_askpass:
            options.append("BatchMode=yes")
        if settings.values.get("serveraliveinterval") == "0":
            options.append("ServerAliveInterval=11")  # ssh gives up after four intervals
        if not settings.get("controlpersist"):
            options.append("ControlMaster=no")  # a master that ends with us would take the user's sessions along
        return [f"-o{option}" for option in options]

    def _asking(self, target: Target) -> contextlib.AbstractContextManager[tuple[Login, dict[str, str]]]:
        if self._askpass:
            return self._askpass.serving(target)
        # A jump host's ssh gets none of our options, and would open a dialog.
        return contextlib.nullcontext((Login(target), {} if self._own_askpass else {"SSH_ASKPASS_REQUIRE": "never"}))

    def _await_session(self, channel: SshChannel, settings: SshSettings, login: Login) -> None:
        # ConnectTimeout is not used, because it would keep running while the user answers a jump host.
        since, pause = time.monotonic(), 0.005
        while not self._closed.wait(pause):
            ended = channel.exit_code is not None
            output = channel.log()
            if _STARTED.search(output):
                return
            if ended:
                could_ask = bool(self._askpass or self._own_askpass)
                raise explain(channel.error_text(), settings, could_ask=could_ask)
            if login.waiting:
                since = time.monotonic()
            greeted = bool(_GREETED.search(output))
            limit = LOGIN_TIMEOUT if greeted or self._own_askpass else _greeting_timeout(settings)
            waited = time.monotonic() - since
            if waited > limit:
                raise _stalled(settings, channel.error_text()) if greeted else failures.silent(settings.place, limit)
            if self._askpass and waited > 1:
                # Tailscale and single sign-on proxies print a link, and wait until it has been visited.
                for line in re.findall(r"^.*https://.*(?=\n)", channel.error_text(), re.MULTILINE):
                    self._askpass.answers.tell(line)
            pause = min(0.1, max(pause, waited / 20))
        raise failures.cancelled()


def _log_steps(settings: SshSettings, channel: SshChannel) -> None:
    if log.isEnabledFor(logging.DEBUG):
        for step in _STEPS.findall(channel.log()):
            log.debug("%s: ssh: %s", settings.target.host, step)


def _greeting_timeout(settings: SshSettings) -> float:
    if settings.get("connecttimeout"):
        return settings.connect_timeout * int(settings.get("connectionattempts") or 1)
    jumps = settings.get("proxyjump")
    if jumps:
        return settings.connect_timeout + PROXY_ALLOWANCE * len(jumps.split(","))
    return settings.connect_timeout + (PROXY_ALLOWANCE if settings.get("proxycommand") else 0)


def _stalled(settings: SshSettings, said: str) -> failures.ConnectFailure:
    last = said.strip().splitlines()[-1:]
    return failures.ConnectFailure(
        ": ".join([f"{settings.place} answered, but the login did not finish within {LOGIN_TIMEOUT:g} s", *last]),
        f"run `{settings.target.command('ssh')}` to see what it waits for",
    )

"""Logging in with paramiko: by key, and then by password if that is what ssh would do next."""

import contextlib
import logging

import paramiko

from launcher.remote.ssh.answers import Answers
from launcher.remote.ssh.failures import NeedsSystemSsh, login_refused
from launcher.remote.ssh.identities import Identities
from launcher.remote.ssh.settings import SshSettings

log = logging.getLogger(__name__)

# Methods that ssh tries before a password, and the setting that turns each on.
_EARLIER = {"gssapi-with-mic": "gssapiauthentication", "hostbased": "hostbasedauthentication"}


class Authentication:
    """A strategy, as paramiko's client calls one. paramiko answers a partial success with the methods still due."""

    def __init__(self, settings: SshSettings, identities: Identities, answers: Answers | None) -> None:
        self._settings, self._identities, self._answers = settings, identities, answers

    def authenticate(self, transport: paramiko.Transport) -> None:
        self._offer_keys(transport)
        if not transport.is_authenticated():
            # Asking on this connection spares the host a failed login, which sshd and fail2ban hold against us.
            self._offer_password(transport)
        if not transport.is_authenticated():
            raise NeedsSystemSsh("no key or password was accepted")
        self._log("logged in")

    def _log(self, step: str) -> None:
        log.debug("%s: %s", self._settings.target.host, step)

    def _offer_keys(self, transport: paramiko.Transport) -> None:
        for key in self._identities.keys(self._settings):
            if key.get_name() == "ssh-rsa" or key.get_name() in transport.preferred_pubkeys:
                self._log(f"offering the public key {key.get_name()} {key.fingerprint}")
                with contextlib.suppress(paramiko.AuthenticationException):
                    if transport.auth_publickey(self._settings.user, key):
                        raise NeedsSystemSsh("the server wants a second factor")
                    return

    def _offer_password(self, transport: paramiko.Transport) -> None:
        settings = self._settings
        self._log("trying the method none")
        try:
            transport.auth_none(settings.user)  # which is all that Tailscale SSH wants
            return
        except paramiko.BadAuthenticationType as refusal:
            methods = refusal.allowed_types
        self._log(f"the server accepts {', '.join(methods)}")
        if self._answers is None or not self._password_is_next(methods):
            return
        account = f"{settings.user}@{settings.get('hostkeyalias') or settings.hostname}"
        with self._answers.login(settings.target) as login:
            for _ in range(int(settings.values.get("numberofpasswordprompts", 3))):
                password = self._answers.answer(login, f"{account}'s password: ")
                if password is None:
                    break
                self._log("trying a password")
                try:
                    transport.auth_password(settings.user, password, fallback=False)
                    return
                except paramiko.AuthenticationException:
                    if not transport.is_active():
                        break
            raise login_refused(settings.target, account, ",".join(methods), could_ask=True)

    def _password_is_next(self, methods: list[str]) -> bool:
        settings = self._settings
        if "password" not in methods or not settings.get("passwordauthentication") or settings.get("batchmode"):
            return False
        if any(method in methods and settings.get(switch) for method, switch in _EARLIER.items()):
            return False
        return self._identities.complete(settings)

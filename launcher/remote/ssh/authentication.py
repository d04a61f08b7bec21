"""Logging in with paramiko: by key, and then by password if that is what ssh would do next."""

import contextlib

import paramiko

from launcher.remote.ssh.answers import Answers
from launcher.remote.ssh.failures import NeedsSystemSsh, login_refused
from launcher.remote.ssh.identities import Identities
from launcher.remote.ssh.settings import Settings

# Methods that ssh tries before a password, and the setting that turns each on.
_EARLIER = {"gssapi-with-mic": "gssapiauthentication", "hostbased": "hostbasedauthentication"}


class Authentication:
    """A strategy, as paramiko's client calls one. paramiko answers a partial success with the methods still due."""

    def __init__(self, settings: Settings, identities: Identities, answers: Answers | None) -> None:
        self._settings, self._identities, self._answers = settings, identities, answers

    def authenticate(self, transport: paramiko.Transport) -> None:
        self._offer_keys(transport)
        if not transport.is_authenticated():
            # Asking on this connection spares the host a failed login, which sshd and fail2ban hold against us.
            self._offer_password(transport)
        if not transport.is_authenticated():
            raise NeedsSystemSsh

    def _offer_keys(self, transport: paramiko.Transport) -> None:
        for key in self._identities.keys(self._settings):
            if key.get_name() == "ssh-rsa" or key.get_name() in transport.preferred_pubkeys:
                with contextlib.suppress(paramiko.AuthenticationException):
                    if transport.auth_publickey(self._settings.user, key):
                        raise NeedsSystemSsh
                    return

    def _offer_password(self, transport: paramiko.Transport) -> None:
        settings = self._settings
        try:
            transport.auth_none(settings.user)  # which is all that Tailscale SSH wants
            return
        except paramiko.BadAuthenticationType as refusal:
            methods = refusal.allowed_types
        if self._answers is None or not self._password_is_next(methods):
            return
        account = f"{settings.user}@{settings.get('hostkeyalias') or settings.hostname}"
        with self._answers.login(settings.target) as login:
            for _ in range(int(settings.values.get("numberofpasswordprompts", 3))):
                password = self._answers.answer(login, f"{account}'s password: ")
                if password is None:
                    break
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

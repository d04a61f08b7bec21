"""Connects through Fabric and paramiko, which needs no process per host and makes a cheaper handshake.

This succeeds only where ssh would. On any doubt it raises NeedsSystemSsh.
"""

import contextlib
import logging
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import fabric
import paramiko

from launcher.remote.ssh import failures
from launcher.remote.ssh.answers import Answers
from launcher.remote.ssh.authentication import Authentication
from launcher.remote.ssh.identities import Identities
from launcher.remote.ssh.known_hosts import HostKey
from launcher.remote.ssh.settings import LOGIN_TIMEOUT, SshSettings
from launcher.remote.ssh.tcp import Wire

log = logging.getLogger(__name__)

LOGGER = "launcher.paramiko"
WINDOW = 4 << 20  # also the most that a slow reader can make us hold for one host
CHUNK = 32768 - 64  # what paramiko fits in one of sshd's packets
ERROR_TAIL = 8192
WAKE_EVERY = 1.0  # seconds
_BROKEN = (paramiko.SSHException, EOFError, OSError)


class _Transport(paramiko.Transport):
    def restrict(self, settings: SshSettings, known: Sequence[HostKey]) -> None:
        """Offer only what the user's ssh would: paramiko's own lists still hold CBC, 3DES and MD5."""
        options = self.get_security_options()
        kinds = {key.kind for key in known}
        if "ssh-rsa" in kinds:
            kinds |= {"rsa-sha2-512", "rsa-sha2-256"}
        # GCM needs no separate MAC, which makes it the fastest in Python by far.
        ciphers = sorted(settings.algorithms("ciphers"), key=lambda name: "-gcm" not in name)
        options.ciphers = _common(ciphers, options.ciphers)
        options.digests = _common(settings.algorithms("macs"), options.digests)
        options.kex = _common(settings.algorithms("kexalgorithms"), options.kex)
        options.key_types = _common(settings.algorithms("hostkeyalgorithms"), kinds & set(options.key_types))
        signatures = settings.algorithms("pubkeyacceptedalgorithms") + settings.algorithms("pubkeyacceptedkeytypes")
        self.disabled_algorithms = {"pubkeys": [name for name in self.preferred_pubkeys if name not in signatures]}


class _OnlyKnown(paramiko.MissingHostKeyPolicy):
    """Takes the place of Fabric's policy, which accepts any key."""

    def __init__(self, host: str, known: Sequence[HostKey]) -> None:
        self._host = host
        self._blobs = {key.blob for key in known}

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        if key.asbytes() not in self._blobs:
            raise failures.NeedsSystemSsh("the host key is not one of those in known_hosts")
        log.debug("%s: its host key, %s %s, is in known_hosts", self._host, key.get_name(), key.fingerprint)


class LibraryChannel:
    def __init__(self, connection: fabric.Connection, wire: Wire, session: paramiko.Channel) -> None:
        self._connection, self._wire, self._session = connection, wire, session
        self._errors = b""
        self._errors_lock = threading.Lock()
        self._closed = False
        session.settimeout(WAKE_EVERY)
        wire.settimeout(WAKE_EVERY)  # paramiko's own 0.1 s keeps a core busy with a few hundred idle hosts

    def read(self) -> bytes:
        while not self._closed:
            try:
                self._take_errors()  # unread stderr uses up the window that stdout needs
                return self._session.recv(WINDOW)
            except TimeoutError:
                continue
            except _BROKEN:
                break
        return b""

    def write(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            try:
                sent = self._session.send(data[done : done + CHUNK])
            except TimeoutError:
                continue
            except _BROKEN:
                sent = 0
            if not sent:
                raise BrokenPipeError("the connection has ended")
            done += sent

    def error_text(self) -> str:
        self._take_errors()
        return self._errors.decode(errors="replace")

    def close(self) -> None:
        self._closed = True
        self._wire.hang_up()
        self._connection.client.close()
        self._wire.close()

    def _take_errors(self) -> None:
        with self._errors_lock, contextlib.suppress(*_BROKEN):
            while self._session.recv_stderr_ready():
                self._errors = (self._errors + self._session.recv_stderr(WINDOW))[-ERROR_TAIL:]


class Library:
    def __init__(self, answers: Answers | None) -> None:
        self._answers = answers
        # paramiko logs a traceback for each failure that it also raises.
        logger = logging.getLogger(LOGGER)
        logger.propagate = False
        logger.setLevel(logging.CRITICAL)
        self._identities = Identities()

    def open(self, wire: Wire, settings: SshSettings, known: Sequence[HostKey], command: str) -> LibraryChannel:
        def make_transport(sock: Wire, **_: Any) -> _Transport:
            transport = _Transport(sock, default_window_size=WINDOW)
            transport.restrict(settings, known)
            transport.handshake_timeout = LOGIN_TIMEOUT
            return transport

        connection = fabric.Connection(
            settings.hostname,
            user=settings.user,
            port=settings.port,
            # Lazy, so that no fabric.yaml and no second reading of ~/.ssh/config can change what ssh reported.
            # One each, because a connection writes to its config, and threads would see it half merged.
            config=fabric.Config(lazy=True, ssh_config=paramiko.SSHConfig()),
            connect_timeout=settings.connect_timeout + LOGIN_TIMEOUT,
            connect_kwargs={
                "sock": wire,
                "transport_factory": make_transport,
                "auth_strategy": Authentication(settings, self._identities, self._answers),
                "banner_timeout": settings.connect_timeout,
                "auth_timeout": LOGIN_TIMEOUT,
                "channel_timeout": LOGIN_TIMEOUT,
            },
        )
        connection.client.set_log_channel(LOGGER)
        connection.client.set_missing_host_key_policy(_OnlyKnown(settings.target.host, known))
        try:
            session = connection.create_session()
            session.exec_command(command)
        except Exception as error:
            transport = connection.client.get_transport()
            wire.hang_up()
            connection.client.close()
            if isinstance(error, failures.ConnectFailure):
                raise
            raise _as_failure(error, settings, greeted=not transport or bool(transport.remote_version)) from error
        return LibraryChannel(connection, wire, session)

    def close(self) -> None:
        self._identities.close()


def _as_failure(error: Exception, settings: SshSettings, greeted: bool) -> Exception:
    cause = error.__context__ or error
    if not greeted and isinstance(cause, TimeoutError):
        return failures.silent(settings.place, settings.connect_timeout)
    if not greeted and isinstance(cause, EOFError | ConnectionError):
        return failures.dropped(settings.place)
    return failures.NeedsSystemSsh()


def _common(wanted: Iterable[str], supported: Iterable[str]) -> list[str]:
    if common := [name for name in wanted if name in supported]:
        return common
    raise failures.NeedsSystemSsh("it has none of the algorithms that the settings allow")

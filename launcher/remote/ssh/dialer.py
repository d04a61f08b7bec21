"""Opens a channel to a host by the cheapest way that behaves as `ssh` would."""

import errno
import logging
import shutil
import threading
import weakref
from typing import TYPE_CHECKING

from launcher.contract.errors import Finding, Unreachable
from launcher.contract.prompter import Prompter
from launcher.remote.channel import Channel
from launcher.remote.ssh import failures, tcp
from launcher.remote.ssh.answers import Answers
from launcher.remote.ssh.gate import Gate
from launcher.remote.ssh.known_hosts import HostKey, KnownHosts
from launcher.remote.ssh.settings import SshSettings, has_own_askpass, read_settings
from launcher.remote.ssh.target import parse_target

if TYPE_CHECKING:
    from launcher.remote.ssh.library import Library
    from launcher.remote.ssh.system import SystemSsh

log = logging.getLogger(__name__)

SETTINGS_READERS = 4  # each is a process, and holds a few descriptors


class Dialer:
    """Opens channels from any thread. It remembers settings, keys and answers, so a reconnect asks nothing again."""

    def __init__(self, prompter: Prompter | None) -> None:
        self._answers = Answers(prompter) if prompter and not has_own_askpass() else None
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._loading = threading.Lock()
        self._readers = threading.Semaphore(SETTINGS_READERS)
        self._known_hosts = KnownHosts()
        self._settings: dict[str, SshSettings] = {}
        self._beyond_library: set[str] = set()
        self._gates: dict[str, Gate] = {}
        self._wires: weakref.WeakSet[tcp.Wire] = weakref.WeakSet()
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._ssh = shutil.which("ssh")
        self._library: Library | None = None
        self._system: SystemSsh | None = None

    def preload(self) -> None:
        """Import Fabric and paramiko now, for a caller that has a thread to spare."""
        self._get_library()

    def open(self, name: str, target: str, command: str) -> Channel:
        """Run `command` on the host. Closing the channel closes its connection. Raises Unreachable."""
        try:
            settings = self._settings_for(target)
            log.debug("%s: ssh -G resolves %s to user %s at %s", name, target, settings.user, settings.place)
            with self._lock:
                gate = self._gates.setdefault(settings.first_hop, Gate(self._closed))
            channel = gate.through(lambda: self._connect(target, settings, command))
            with self._lock:
                if not self._closed.is_set():
                    self._channels.add(channel)
                    log.debug("%s: started the command %.40r", name, command)
                    return channel
            channel.close()
            raise failures.cancelled()
        except failures.ConnectFailure as failure:
            log.debug("%s: cannot connect: %s", name, failure.cause)
            raise Unreachable(Finding(failure.cause, failure.remedy, (name,))) from failure
        except OSError as error:
            remedy = "raise the limit with `ulimit -n 4096`" if error.errno == errno.EMFILE else "check this machine"
            raise Unreachable(Finding(f"cannot start a connection: {error}", remedy, (name,))) from error

    def close(self) -> None:
        """End every channel, and every `open` that is under way."""
        with self._lock:
            self._closed.set()
            wires, channels = list(self._wires), list(self._channels)
        for wire in wires:
            wire.hang_up()
        for each in (*channels, self._library, self._system):
            if each:
                each.close()

    def _settings_for(self, target: str) -> SshSettings:
        if self._ssh is None:
            raise failures.ConnectFailure(
                "this machine has no `ssh` on its PATH", "install OpenSSH's client (on Debian, openssh-client)"
            )
        if target not in self._settings:
            try:
                parsed = parse_target(target)
            except ValueError as error:
                raise failures.ConnectFailure(str(error), "write it as host, user@host or user@host:port") from None
            with self._readers:
                if self._closed.is_set():
                    raise failures.cancelled()
                self._settings[target] = read_settings(self._ssh, parsed)
        return self._settings[target]

    def _connect(self, target: str, settings: SshSettings, command: str) -> Channel:
        while self._answers and not self._answers.await_quiet(0.2):
            if self._closed.is_set():
                raise failures.cancelled()
        if target in self._beyond_library:
            reason = "it was needed before"
        elif unsupported := settings.unsupported:
            reason = f"paramiko cannot honour {unsupported}"
        elif known := self._known_hosts.keys(settings.known_as, settings.known_hosts_files):
            log.debug("%s: using paramiko, because its settings are plain and its host key is known", target)
            try:
                return self._connect_by_library(settings, known, command)
            except failures.NeedsSystemSsh as error:
                reason = f"paramiko did not get in: {error.__cause__ or error!r}"
        else:
            reason = f"known_hosts has no key under the exact name {settings.known_as}"
        log.debug("%s: using %s, because %s", target, self._ssh, reason)
        channel = self._get_system().open(settings, command)
        self._beyond_library.add(target)
        return channel

    def _connect_by_library(self, settings: SshSettings, known: list[HostKey], command: str) -> Channel:
        wire = tcp.connect(settings)  # first, so that sshd gets ready while paramiko is imported
        try:
            log.debug("%s: connected to %s", settings.target.host, settings.place)
            with self._lock:
                if self._closed.is_set():
                    raise failures.cancelled()
                self._wires.add(wire)
            return self._get_library().open(wire, settings, known, command)
        except BaseException:
            wire.close()
            raise

    def _get_library(self) -> "Library":
        with self._loading:
            if self._library is None:
                from launcher.remote.ssh.library import Library

                self._library = Library(self._answers)
            return self._library

    def _get_system(self) -> "SystemSsh":
        from launcher.remote.ssh.system import SystemSsh

        assert self._ssh
        with self._lock:
            if self._closed.is_set():
                raise failures.cancelled()
            if self._system is None:
                self._system = SystemSsh(self._ssh, self._answers, self._closed)
            return self._system

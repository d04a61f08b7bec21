"""All of a job's hosts, worked on in parallel."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, TypeVar

from launcher.config.model import Host
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused, Unreachable, merge_errors
from launcher.contract.orders import CUT_SLACK
from launcher.contract.prompter import Prompter
from launcher.remote import bootstrap, bundle
from launcher.remote.agent import Agent
from launcher.remote.bootstrap import BootWord
from launcher.remote.channel import Channel

if TYPE_CHECKING:
    from launcher.remote.ssh import Dialer

log = logging.getLogger(__name__)

T = TypeVar("T")
PING_EVERY = 5.0
_WATCH_EVERY = 0.25


class Spawner(Protocol):
    """A way to hosts other than SSH, which knows each one's Python."""

    def start_python(self, host: Host, arguments: Sequence[str]) -> Channel: ...

    def explain(self, host: Host, said: str) -> Finding:
        """Says why Python did not start, from the last line of the channel's stderr."""


class Fleet:
    """Connects to a host when it is first needed, and again after a connection is lost."""

    def __init__(
        self,
        hosts: Iterable[Host],
        prompter: Prompter | None = None,
        secrets: Sequence[str] = (),
        spawner: Spawner | None = None,
    ) -> None:
        self._secrets = secrets  # values to hide in the debug log
        self._spawner = spawner
        self.hosts = tuple(hosts)
        self._prompter = prompter
        self._dialer: Dialer | None = None
        self._agents: dict[str, Agent] = {}
        self._connecting: dict[str, threading.Lock] = {}
        self._failed_early: dict[str, Exception] = {}
        self._working: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._stall = 0.0
        threading.Thread(target=self._watch, daemon=True).start()
        threading.Thread(target=self._ping, daemon=True).start()

    def agent(self, host: Host) -> Agent:
        if self._closed.is_set():
            raise ConfigError(
                Finding("this Cluster has been closed", "use it inside its `with` block, or make another")
            )
        with self._connecting.setdefault(host.name, threading.Lock()):
            if error := self._failed_early.pop(host.name, None):
                raise error
            agent = self._agents.get(host.name)
            return self._connect(host) if agent is None or agent.closed else agent

    def connect_early(self, hosts: Sequence[Host]) -> None:
        """Connect in the background, while the caller does something else. A failure shows at the host's first use."""

        def connect(host: Host) -> None:
            with self._connecting.setdefault(host.name, threading.Lock()):
                agent = self._agents.get(host.name)
                try:
                    if agent is None or agent.closed:
                        self._connect(host)
                except Exception as error:
                    self._failed_early[host.name] = error

        for host in hosts:
            threading.Thread(target=connect, args=(host,), daemon=True).start()
        # The caller's work would only slow this import, which every handshake waits for.
        if not all(host.local for host in hosts):
            self._get_dialer().preload()

    def attempt(
        self, work: Callable[[Host, Agent], T], hosts: Iterable[Host] | None = None
    ) -> dict[str, T | DdpctlError]:
        """Does the work on all hosts at once. Returns each host's result or error, in the hosts' order."""
        chosen = self.hosts if hosts is None else tuple(hosts)
        results: dict[str, T | DdpctlError] = {}
        crashes: list[BaseException] = []

        def work_on(host: Host) -> None:
            try:
                results[host.name] = work(host, self.agent(host))
            except DdpctlError as error:
                results[host.name] = error
            except BaseException as error:
                crashes.append(error)

        threads = self._working = [threading.Thread(target=work_on, args=(host,), daemon=True) for host in chosen]
        for thread in threads:
            thread.start()
        _join(threads)
        if crashes:
            raise crashes[0]
        return {host.name: results[host.name] for host in chosen}

    def each(self, work: Callable[[Host, Agent], T], hosts: Iterable[Host] | None = None) -> dict[str, T]:
        """Finishes on every host, then raises all of the errors as one."""
        results = self.attempt(work, hosts)
        errors = [result for result in results.values() if isinstance(result, DdpctlError)]
        if errors:
            raise merge_errors(errors)
        return {name: result for name, result in results.items() if not isinstance(result, DdpctlError)}

    @contextlib.contextmanager
    def outlasting_stalls(self, seconds: float) -> Iterator[None]:
        """Lets a host be silent for this long in the block, whose work would be costly to begin again."""
        before = self._stall
        self._set_stall(seconds + CUT_SLACK)
        try:
            yield
        finally:
            self._set_stall(before)

    def _set_stall(self, seconds: float) -> None:
        self._stall = seconds
        for agent in list(self._agents.values()):
            agent.stall = seconds

    def settle(self) -> None:
        """Wait for work that an interrupt left running."""
        _join(self._working)

    def disconnect(self) -> None:
        """Ends the agents, and with them whatever they hold. Later work connects again."""
        self._failed_early.clear()
        agents = list(self._agents.values())
        threads = [threading.Thread(target=agent.close, daemon=True) for agent in agents if not agent.closed]
        for thread in threads:
            thread.start()
        _join(threads)

    def close(self) -> None:
        self._closed.set()
        self.disconnect()
        if self._dialer:
            self._dialer.close()

    def _connect(self, host: Host) -> Agent:
        loader = [*bootstrap.PYTHON_FLAGS, "-c", bootstrap.LOADER, bundle.digest()]
        if self._spawner:
            agent, word = self._boot(host, self._spawner.start_python(host, loader), b"")
        elif host.local:
            from launcher.remote.process import ProcessChannel

            log.debug("%s: starting a local agent with %s", host.name, sys.executable)
            agent, word = self._boot(host, ProcessChannel([sys.executable, *loader]), b"")
        else:
            agent, word = self._boot(host, self._open(host, "sh"), bootstrap.shell_script(bundle.digest(), host.python))
            if word in (None, "windows"):
                agent, word = self._boot_windows(host, agent, word)
        if word in ("have", "need"):
            return agent
        said = agent.error_text() or " ".join(agent.noise.decode("utf-8", "replace").strip().splitlines()[-3:])
        agent.close()
        if self._spawner:
            raise Unreachable(self._spawner.explain(host, said))
        if word == "nopython":
            remedy = "install one with apt, brew or winget, or set `python` to its path"
            raise Refused(Finding("there is no Python 3.9 or later", remedy, (host.name,)))
        remedy = f"check that `ssh {host.ssh} sh -c true` works"
        raise Unreachable(Finding(f"the login ended at once{said and f': {said}'}", remedy, (host.name,)))

    def _boot_windows(self, host: Host, first: Agent, first_word: BootWord | None) -> tuple[Agent, BootWord | None]:
        from launcher.remote import powershell

        first.close()
        agent, word = self._boot(
            host, self._open(host, powershell.COMMAND), powershell.script(bundle.digest(), host.python)
        )
        if word or first_word:
            return agent, word
        agent.close()
        return first, None

    def _boot(self, host: Host, channel: Channel, script: bytes) -> tuple[Agent, BootWord | None]:
        agent = self._agents[host.name] = Agent(host.name, channel, self._secrets)
        agent.stall = self._stall
        if self._closed.is_set():
            agent.close()
        return agent, agent.boot(script)

    def _open(self, host: Host, command: str) -> Channel:
        return self._get_dialer().open(host.name, host.ssh, command)

    def _get_dialer(self) -> "Dialer":
        with self._lock:
            if self._dialer is None:
                from launcher.remote.ssh import Dialer

                self._dialer = Dialer(self._prompter)
            return self._dialer

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(_WATCH_EVERY):
            now = time.monotonic()
            for agent in list(self._agents.values()):
                if now - last > 4 * _WATCH_EVERY:
                    agent.extend_deadline(now - last)
                agent.expire(now)
            last = now

    def _ping(self) -> None:
        while not self._closed.wait(PING_EVERY):
            for agent in list(self._agents.values()):
                agent.ping()


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        while thread.is_alive():
            thread.join(0.5)  # on Windows, a wait without a limit cannot be interrupted

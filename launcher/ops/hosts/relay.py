"""Getting batches of files to many hosts: the controller sends to one, and each passes the blocks on to the next."""

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.events import Progress
from launcher.contract.status import Endpoint
from launcher.host.agent.calls import runs, transfer
from launcher.ops.context import Context
from launcher.ops.launch.network import choose_network
from launcher.ops.launch.survey import survey
from launcher.ops.outcomes import split
from launcher.remote.agent import Agent
from launcher.remote.transfer import Places, Source, begin, bytes_in, send_blocks

T = TypeVar("T")
TASK = "pushing"


class Relay:
    """A host that fails is left out from then on, with its error in `errors`."""

    def __init__(self, context: Context, hosts: Sequence[Host], folders: Mapping[str, str], total: int) -> None:
        self._context, self._hosts, self._folders = context, list(hosts), folders
        self._secret, self._timeout = os.urandom(16).hex(), context.config.job.peer_timeout
        # The relay is not encrypted, and a job that always takes the bridge has asked for that.
        may_relay = len(hosts) > 1 and context.config.job.collectives != "bridge"
        self._servers = self._start_servers() if may_relay else {}
        self._counting = threading.Lock()
        self._total, self._done = total, Counter[str]()
        self.errors: dict[str, DdpctlError] = {}
        self.received = Counter[str]()  # bytes, by host
        self.sent = 0  # by the controller

    def deliver(self, batch: Sequence[Source]) -> None:
        fleet = self._context.fleet
        if not self._hosts:
            return
        size = sum(source.hashed().info.size for source in batch)
        missing = self._sift(
            fleet.attempt(lambda host, agent: begin(agent, self._folders[host.name], batch), self._hosts)
        )
        for name, places in missing.items():
            self._count(name, size - bytes_in(batch, places), travelled=False)
        while chain := [host for host in self._hosts if missing.get(host.name)]:
            stuck = self._pass_along(batch, chain, missing)
            missing = self._sift(fleet.attempt(lambda host, agent: agent.call(transfer.missing), stuck))
        placed = self._sift(fleet.attempt(lambda host, agent: agent.call(transfer.finish, rename=True), self._hosts))
        for name, each in placed.items():
            if each.set_aside:
                message = f"the push replaced the host's newer {wording.some(each.set_aside)}"
                remedy = f"what was there is now in {each.aside_folder}"
                self._context.listener(Finding(message, remedy, (name,), "warning"))

    def close(self) -> None:
        self._context.listener(Progress(TASK, self._total, self._total))

    def _pass_along(self, batch: Sequence[Source], chain: Sequence[Host], missing: Mapping[str, Places]) -> list[Host]:
        """Returns the hosts that did not get everything from the one before them."""
        sources = {host.name: self._servers.get(before.name) for before, host in pairwise(chain)}

        def receive(host: Host, agent: Agent) -> str | None:
            try:
                if source := sources.get(host.name):
                    return agent.stream(
                        transfer.fetch, lambda size: self._count(host.name, size), source, self._secret, self._timeout
                    )
                send_blocks(agent, batch, missing[host.name], lambda size: self._count(host.name, size, direct=True))
            except DdpctlError:
                agent.close()  # so that the next host does not wait for it
                raise
            return None

        stuck = self._sift(self._context.fleet.attempt(receive, chain))
        if first := next(iter(stuck), None):
            self._context.note(f"{first} gets the rest from this machine, since the relay broke: {stuck[first]}")
        return [host for host in chain if host.name in stuck]

    def _start_servers(self) -> dict[str, Endpoint]:
        context, hosts = self._context, self._hosts
        try:
            network = choose_network(context, survey(context, hosts, {host.name: () for host in hosts}))
        except Refused as error:
            message = f"each host gets its copy from this machine: {error.findings[0]}"
            context.listener(Finding(message, "`ddpctl doctor` checks the network between them", (), "warning"))
            return {}

        def serve(host: Host, agent: Agent) -> Endpoint:
            agent.call(runs.release)
            address = network[host.name].address
            return Endpoint(address, agent.call(transfer.serve, address, self._secret, self._timeout))

        return split(context.fleet.attempt(serve, hosts)).answers

    def _sift(self, results: Mapping[str, T | DdpctlError | None]) -> dict[str, T]:
        outcomes = split(results)
        self.errors.update(outcomes.errors)
        self._hosts = [host for host in self._hosts if host.name not in self.errors]
        return outcomes.answers

    def _count(self, name: str, size: int, *, travelled: bool = True, direct: bool = False) -> None:
        with self._counting:
            self._done[name] += size
            self.received[name] += size if travelled else 0
            self.sent += size if direct else 0
            slowest = min(self._done[host.name] for host in self._hosts)
            self._context.listener(Progress(TASK, slowest, self._total))

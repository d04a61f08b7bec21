"""A debugger prompt on a rank that waits in `breakpoint()`."""

import contextlib
from collections.abc import Iterator

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding
from launcher.host.agent.calls import debugger
from launcher.host.agent.calls.debugger import Stop
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.plan import roles
from launcher.remote.agent import Agent


class Debugger:
    """pdb on one rank. `waiting` becomes False once the rank has gone on, or has ended."""

    def __init__(self, agent: Agent, stop: Stop) -> None:
        self.host, self.rank, self.trial, self.where = agent.name, stop.rank, stop.trial, stop.where
        self.waiting = True
        self._agent, self._stop = agent, stop

    def send(self, command: str) -> str:
        """Run one pdb command, and return what it printed, up to and with the next prompt."""
        if not self.waiting:
            raise DdpctlError(Finding(f"rank {self.rank} no longer waits", "attach again at its next breakpoint"))
        self._agent.call(debugger.send, self._stop, command)
        while (reply := self._agent.call(debugger.receive, self._stop)) is None:
            pass
        self.waiting = reply.waiting
        return reply.output


@contextlib.contextmanager
def attach(context: Context, rank: int | None, trial: int | None) -> Iterator[Debugger]:
    hosts = {host.name: host for host in roles.workers(context.config)}
    found = split(
        context.fleet.attempt(lambda host, agent: agent.call(debugger.find, context.job, host.name), hosts.values())
    )
    context.warn(found.warnings)
    stops = sorted(((stop.trial or 0, stop.rank), name, stop) for name, own in found.answers.items() for stop in own)
    chosen = [(name, stop) for _, name, stop in stops if rank in (None, stop.rank) and trial in (None, stop.trial)]
    if not stops:
        raise DdpctlError(
            Finding(f"no rank of {context.job} waits in breakpoint()", "`ddpctl stacks` shows where they are")
        )
    if not chosen:
        names = [f"rank {s.rank}" if s.trial is None else f"rank {s.rank} of trial {s.trial}" for _, _, s in stops]
        raise DdpctlError(Finding("that rank does not wait in breakpoint()", f"choose from {wording.some(names, 8)}"))
    name, stop = chosen[0]
    agent = context.fleet.agent(hosts[name])
    agent.call(debugger.attach, stop)
    try:
        yield Debugger(agent, stop)
    except BaseException:
        agent.close()  # a call may be under way
        raise
    agent.call(debugger.detach)

"""Making sure that one controller starts a job, and that no earlier run of it is alive."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.facts import Claim
from launcher.contract.plan import run_number
from launcher.contract.sync import Copy
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.runs import elsewhere
from launcher.ops.runs.stop import stop
from launcher.plan import roles

RIVAL_WAIT = 40.0  # longer than the lease of an agent whose controller was cut off


@contextlib.contextmanager
def hold_for_launch(context: Context) -> Iterator[None]:
    """Release the claims and ports taken in the block if it fails. A host that is launched releases its own."""
    try:
        yield
    except BaseException:
        context.fleet.disconnect()  # they end with the agents
        raise


@contextlib.contextmanager
def hold_for_checks(context: Context) -> Iterator[None]:
    """Release the ports taken in the block at its end."""
    try:
        yield
    finally:
        context.fleet.disconnect()


class Claimed(NamedTuple):
    number: int  # of the new run
    to_sync: list[Host]  # those that were not found to have their copy of the project


def claim(
    context: Context,
    hosts: Sequence[Host],
    copies: Mapping[str, Copy],
    *,
    replace: bool,
    rehearse: Callable[[], object] = lambda: None,
) -> Claimed:
    """Take the job's lock on each host, end what dead runs left behind, and ask whether its copy is in place.

    `rehearse` runs before a live run is replaced, and raises if the new one would be refused.
    """
    claims = _ask(context, hosts, copies, 0.2)
    # When two controllers race, the one that got the first host goes on and the other gives way.
    if claims[hosts[0].name].granted and (contested := [host for host in hosts if not claims[host.name].granted]):
        claims.update(_ask(context, contested, copies, RIVAL_WAIT))
    if busy := tuple(name for name, answer in claims.items() if not answer.granted):
        remedy = "wait for it; the claim of one that was cut off lapses within 30 s, or peer_timeout during a sync"
        raise Refused(Finding(f"another ddpctl is starting {context.job} right now", remedy, busy))
    if leftovers := sum(answer.leftovers for answer in claims.values()):
        context.note(f"ended {wording.counted(leftovers, 'process')} that an earlier run left behind")
    live = {name: answer.live[-1] for name, answer in claims.items() if answer.live}
    earlier = elsewhere.earlier_runs(context)
    unlisted = {host.name: host for host, view in earlier if view.alive and view.plan.run not in live.values()}
    live.update({host.name: view.plan.run for host, view in earlier if host.name in unlisted})
    if live:
        number = run_number(max(live.values()))
        if not replace:
            there = f" -H {','.join(host.ssh for host in unlisted.values())}" if unlisted else ""
            remedy = f"end it with `ddpctl stop{there}`, or pass --replace; with another --name, both can run"
            raise Refused(Finding(f"{context.job} is already running (run {number})", remedy, tuple(live)))
        try:
            rehearse()
        except DdpctlError:
            context.note(f"run {number} is left running, since the new one cannot start")
            raise
        context.note(f"stopping run {number}, to replace it")
        stop(context, [*hosts, *unlisted.values()])
    numbers = [*(answer.last_number for answer in claims.values()), *(run_number(v.plan.run) for _, v in earlier)]
    return Claimed(max(numbers) + 1, [host for host in hosts if not claims[host.name].has_copy])


def _ask(context: Context, hosts: Sequence[Host], copies: Mapping[str, Copy], wait: float) -> dict[str, Claim]:
    listed = [host.name for host in roles.members(context.config)]
    return context.fleet.each(
        lambda host, agent: agent.call(runs.claim, context.job, host.name, wait, copies.get(host.name), listed),
        hosts,
    )

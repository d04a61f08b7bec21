"""Making sure that one controller starts a job, and that no earlier run of it is alive."""

from collections.abc import Sequence

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.facts import Claim
from launcher.contract.plan import run_number
from launcher.contract.records import from_data
from launcher.ops.context import Context
from launcher.ops.stop import stop

RIVAL_WAIT = 40.0  # longer than the lease of an agent whose controller was cut off


def claim(context: Context, hosts: Sequence[Host], *, replace: bool) -> int:
    """Clears dead runs' leftovers too. Returns the new run's number."""
    claims = _ask(context, hosts, 0.2)
    # When two controllers race, the one that got the first host goes on and the other gives way.
    if claims[hosts[0].name].granted and (contested := [host for host in hosts if not claims[host.name].granted]):
        claims.update(_ask(context, contested, RIVAL_WAIT))
    if busy := tuple(name for name, answer in claims.items() if not answer.granted):
        remedy = "wait for it; the claim of one that was cut off lapses within 30 s"
        raise Refused(Finding(f"another ddpctl is starting {context.job} right now", remedy, busy))
    if leftovers := sum(answer.leftovers for answer in claims.values()):
        context.note(f"ended {wording.counted(leftovers, 'process')} that an earlier run left behind")
    if live := {name: answer.live[-1] for name, answer in claims.items() if answer.live}:
        number = run_number(max(live.values()))
        if not replace:
            remedy = "end it with `ddpctl stop`, or pass --replace"
            raise Refused(Finding(f"{context.job} is already running (run {number})", remedy, tuple(live)))
        context.note(f"stopping run {number}, to replace it")
        stop(context, hosts)
    return max(answer.last_number for answer in claims.values()) + 1


def _ask(context: Context, hosts: Sequence[Host], wait: float) -> dict[str, Claim]:
    return context.fleet.each(
        lambda host, agent: from_data(Claim, agent.call("runs.claim", job=context.job, host=host.name, wait=wait)),
        hosts,
    )

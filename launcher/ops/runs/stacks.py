"""Where every rank stands."""

from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.status import StackGroup
from launcher.diagnose.stacks import group_stacks
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.status import look


def stacks(context: Context) -> list[StackGroup]:
    seen = split(look(context))
    live = {name: view for name, view in seen.answers.items() if view.alive}
    if not live:
        raise DdpctlError(Finding(f"{context.job} is not running", "`ddpctl status` says how it ended"))
    if all(view.plan.queue for view in live.values()):
        remedy = "`ddpctl status` shows its state; the stack of a trial that is silent for hang_after goes to the log"
        raise DdpctlError(Finding(f"{context.job} is queued or is a sweep, and has no ranks of its own", remedy))
    results = context.fleet.attempt(
        lambda host, agent: agent.call(
            runs.stacks, context.job, live[host.name].host or host.name, live[host.name].plan.run
        ),
        [host for host in context.config.hosts if host.name in live],
    )
    taken = split(results)
    context.warn([*seen.warnings, *taken.warnings])
    dumps = {(name, int(rank)): dump for name, own in taken.answers.items() for rank, dump in own.items()}
    return group_stacks(dumps, {name: view.workdir for name, view in live.items()})

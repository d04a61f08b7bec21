"""Where every rank stands."""

from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.history import View
from launcher.contract.status import StackGroup
from launcher.diagnose.stacks import group_stacks
from launcher.ops.context import Context
from launcher.ops.status import look


def stacks(context: Context) -> list[StackGroup]:
    seen = look(context)
    live = {name: view for name, view in seen.items() if isinstance(view, View) and view.alive}
    if not live:
        raise DdpctlError(Finding(f"{context.job} is not running", "`ddpctl status` says how it ended"))
    results = context.fleet.attempt(
        lambda host, agent: agent.call("runs.stacks", job=context.job, host=host.name, run=live[host.name].plan.run),
        [host for host in context.config.hosts if host.name in live],
    )
    errors = [result for result in [*seen.values(), *results.values()] if isinstance(result, DdpctlError)]
    context.warn([finding._replace(severity="warning") for error in errors for finding in error.findings])
    dumps = {
        (name, int(rank)): dump
        for name, result in results.items()
        if isinstance(result, dict)
        for rank, dump in result.items()
    }
    return group_stacks(dumps, {name: view.workdir for name, view in live.items()})

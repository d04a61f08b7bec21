"""Attaching to a run that is under way."""

from launcher.contract.errors import DdpctlError, Finding
from launcher.host.agent.calls import logs as host_logs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.logs import Reader
from launcher.ops.runs.status import look
from launcher.plan import roles


def attach(context: Context) -> Reader:
    """Make a reader of the latest run that gives only what its supervisors say from now on."""
    seen = look(context)
    views = split(seen).answers
    if not views:
        raise DdpctlError(Finding(f"{context.job} has not run on these hosts", "start it with `ddpctl start`"))
    plan = next(iter(views.values())).plan
    hosts = [host for host in roles.members(context.config) if host.name in plan.procs or host.name in views]
    names = {name: view.host or name for name, view in views.items()}
    ends = context.fleet.attempt(
        lambda host, agent: agent.call(host_logs.tail, context.job, names[host.name], plan.run, lines=0),
        [host for host in hosts if host.name in views],
    )
    return Reader(context, plan.run, hosts, only="ddpctl", cursors=split(ends).answers, names=names)

"""A live run of the job on hosts that this launch does not name."""

from launcher.config.model import Host
from launcher.contract.history import View
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.plan import roles
from launcher.project import cache


def remember(context: Context) -> None:
    """Note where the job is being started, for a later launch from this machine on other hosts."""
    cache.store("hosts", _key(context), [[host.name, host.ssh, host.python] for host in roles.members(context.config)])


def forget(context: Context) -> None:
    """Note that the job has ended on this command's hosts."""
    if _remembered(context):
        cache.store("hosts", _key(context), [[host.name, host.ssh, host.python] for host in _others(context)])


def earlier_runs(context: Context) -> list[tuple[Host, View]]:
    """Asks the hosts of the last launch that are not in this one for their latest run. Some may not answer."""
    others = _others(context)
    seen = context.fleet.attempt(lambda host, agent: agent.call(runs.view, context.job, host.name, None), others)
    views = split(seen).answers
    return [(host, views[host.name]) for host in others if host.name in views]


def _others(context: Context) -> list[Host]:
    names = {host.name for host in roles.members(context.config)}
    return [host for host in _remembered(context) if host.name not in names]


def _remembered(context: Context) -> list[Host]:
    return [Host(name, ssh, python=python) for name, ssh, python in cache.load("hosts", _key(context)) or ()]


def _key(context: Context) -> str:
    return f"{context.config.project}\n{context.job}"

"""Proving that peers can reach the job's own Python. The paths were proved to the agent's, which may be another."""

from collections.abc import Sequence

from launcher.config.model import Host
from launcher.contract.errors import Finding
from launcher.contract.probes import Dial
from launcher.diagnose.paths import blocked_program
from launcher.host.agent.calls import listeners
from launcher.ops.context import Context
from launcher.ops.doctor.paths import PathReport
from launcher.ops.launch.network import dial
from launcher.plan import variables
from launcher.plan.network import Site
from launcher.remote.agent import Agent


def check_listeners(context: Context, sites: Sequence[Site], report: PathReport) -> list[Finding]:
    """Have one peer dial each host's Python, along a path that works."""
    by_name = {site.name: site for site in sites}
    proven = {path.target: (path.source, path.reach.dial.address) for path in report.paths if path.reach}

    def start(host: Host, agent: Agent) -> listeners.Listener | None:
        survey = by_name[host.name].survey
        if survey.python is None or not survey.python.version or survey.prefix:
            return None
        return agent.call(listeners.start, python=survey.python.path, env=variables.for_host(host, survey, None))

    started = context.fleet.each(start, [by_name[name].host for name in proven])
    listening = {name: listener for name, listener in started.items() if listener}
    dials: dict[str, list[Dial]] = {}
    for name, listener in listening.items():
        source, address = proven[name]
        dials.setdefault(source, []).append(Dial(name, address, listener.port, listener.token))
    return [
        blocked_program(source, by_name[reach.dial.host], listening[reach.dial.host].program, reach)
        for source, reaches in dial(context, sites, dials).items()
        for reach in reaches
        if not reach.ok
    ]

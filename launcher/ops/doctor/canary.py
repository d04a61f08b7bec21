"""Proving that a detached process outlives its SSH session, and can still reach its peers."""

import time
from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.probes import Dial
from launcher.contract.status import Checkup, Measurement
from launcher.diagnose.health import check_canary
from launcher.host.agent.calls import checkup
from launcher.ops.context import Context
from launcher.ops.doctor.paths import PathReport
from launcher.plan import variables
from launcher.plan.network import Site
from launcher.remote.agent import Agent

LOGOUT_WAIT = 0.4  # for whatever cleans up after a session to do so
PEERS = 2


def check_canaries(context: Context, sites: Sequence[Site], report: PathReport) -> Checkup:
    """Detach a process on each host, log out, and ask for it again. Logging out releases the surveyed ports."""
    by_name, hosts = {site.name: site for site in sites}, [site.host for site in sites]

    def start(host: Host, agent: Agent) -> str:
        survey = by_name[host.name].survey
        python = survey.python.path if survey.python and survey.python.version and not survey.prefix else None
        name = agent.call(checkup.start_canary, python=python, env=variables.for_host(host, survey, None))
        agent.close()
        return name

    names = context.fleet.each(start, hosts)
    time.sleep(LOGOUT_WAIT)
    listening = context.fleet.each(lambda host, agent: agent.call(checkup.listen), hosts)
    answers = context.fleet.each(
        lambda host, agent: agent.call(checkup.ask_canary, names[host.name], _dials(host, report, listening)),
        hosts,
    )
    findings: list[Finding] = []
    for name, answer in answers.items():
        findings += check_canary(by_name[name], answer.alive, answer.error, answer.reaches)
    if findings:
        detail = f"failed on {wording.host_list(finding.hosts[0] for finding in findings)}"
    elif all(answer.reaches for answer in answers.values()):
        detail = "outlived its session and reached its peers on each host"
    else:  # it dials only along paths that work
        detail = "outlived its session on each host"
    return Checkup(tuple(findings), (Measurement("detached process", not findings, detail),))


def _dials(host: Host, report: PathReport, listening: Mapping[str, checkup.Listening]) -> list[Dial]:
    proven = [path.reach.dial for path in report.paths if path.source == host.name and path.reach]
    return [Dial(each.host, each.address, *listening[each.host]) for each in proven[:PEERS]]

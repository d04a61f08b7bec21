"""Proving that a detached process outlives its SSH session, and can still reach its peers."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data
from launcher.contract.status import Checkup, Measurement
from launcher.diagnose.health import check_canary
from launcher.ops.context import Context
from launcher.ops.matrix import Matrix
from launcher.plan import variables
from launcher.plan.network import Site
from launcher.remote.agent import Agent

LOGOUT_WAIT = 0.4  # for whatever cleans up after a session to do so
PEERS = 2


def check_canaries(context: Context, sites: Sequence[Site], matrix: Matrix) -> Checkup:
    """Ends the hosts' agents, and with them the survey's hold on ports."""
    by_name, hosts = {site.name: site for site in sites}, [site.host for site in sites]

    def start(host: Host, agent: Agent) -> str:
        survey = by_name[host.name].survey
        python = survey.python.path if survey.python and survey.python.version else None
        name = agent.call("checkup.start_canary", python=python, env=variables.for_host(host, survey, None))
        agent.close()
        return str(name)

    names = context.fleet.each(start, hosts)
    time.sleep(LOGOUT_WAIT)
    doors = context.fleet.each(lambda host, agent: agent.call("checkup.listen"), hosts)
    answers = context.fleet.each(
        lambda host, agent: agent.call("checkup.ask_canary", name=names[host.name], dials=_dials(host, matrix, doors)),
        hosts,
    )
    findings: list[Finding] = []
    for name, answer in answers.items():
        reaches = [from_data(Reach, each) for each in answer.get("reaches", ())]
        findings += check_canary(by_name[name], answer["alive"], answer.get("error"), reaches)
    if findings:
        detail = f"failed on {wording.host_list(finding.hosts[0] for finding in findings)}"
    elif all(answer.get("reaches") for answer in answers.values()):
        detail = "outlived its session and reached its peers on each host"
    else:  # it dials only along paths that work
        detail = "outlived its session on each host"
    return Checkup(tuple(findings), (Measurement("detached process", not findings, detail),))


def _dials(host: Host, matrix: Matrix, doors: Mapping[str, Any]) -> list[Dial]:
    proven = [path.reach.dial for path in matrix.paths if path.source == host.name and path.reach]
    return [Dial(each.host, each.address, *doors[each.host]) for each in proven[:PEERS]]

"""Running one command on every host, in the job's environment."""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding, fold_findings
from launcher.ops.context import Context
from launcher.ops.survey import script_needs, survey
from launcher.ops.workload import built_pythons
from launcher.plan import roles, variables
from launcher.remote.agent import Agent


class Answer(NamedTuple):
    """Hosts that said the same."""

    hosts: tuple[str, ...]
    exit_code: int
    output: str


def execute(context: Context, argv: Sequence[str]) -> tuple[list[Answer], list[Finding]]:
    """The answers, and why any host gave none."""
    config, secrets = context.config, context.secrets()

    def run(host: Host, agent: Agent) -> tuple[int, str]:
        (site,) = survey(
            context, [host], script_needs(config, [host]), clear=False, pythons=built_pythons(context, [host])
        )
        agent.call("runs.release")
        python = site.survey.python
        result, output = agent.fetch(
            "execute.run",
            argv=list(argv),
            workdir=roles.workdir(config, host),
            env=variables.for_host(host, site.survey, None),
            secrets=secrets,
            python=python.path if python and python.version else None,
        )
        cut = f"[ddpctl: {wording.counted(result['dropped'], 'more line')} dropped]\n" if result["dropped"] else ""
        return result["code"], output.decode("utf-8", "backslashreplace") + cut

    alike: dict[tuple[int, str], list[str]] = {}
    findings: list[Finding] = []
    for name, result in context.fleet.attempt(run, roles.workers(config)).items():
        if isinstance(result, DdpctlError):
            findings += result.findings
        else:
            alike.setdefault(result, []).append(name)
    return [Answer(tuple(hosts), *result) for result, hosts in alike.items()], fold_findings(findings)

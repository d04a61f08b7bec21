"""Running one command on every host, in the job's environment."""

from collections.abc import Mapping, Sequence

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, Finding, fold_findings
from launcher.contract.results import CommandOutput, Executed
from launcher.host.agent.calls import execute as host_execute
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.launch.survey import script_needs, survey
from launcher.ops.outcomes import split
from launcher.ops.workloads import built_pythons
from launcher.plan import roles, variables
from launcher.remote.agent import Agent


def execute(context: Context, argv: Sequence[str]) -> Executed:
    if isinstance(argv, str) or not argv:
        raise ConfigError(Finding("the command must be a list of words", 'give one such as ["python", "-V"]'))
    config, secrets = context.config, _secrets(context)

    def run(host: Host, agent: Agent) -> tuple[int, str]:
        (site,) = survey(context, [host], script_needs(config, [host]), built_pythons(context, [host]))
        agent.call(runs.release)
        python = site.survey.python
        result = agent.call(
            host_execute.run,
            argv=argv,
            workdir=roles.workdir(config, host),
            env=variables.for_host(host, site.survey, None),
            secrets=secrets,
            python=python.path if python and python.version else None,
            activated=site.survey.activation,
            prefix=site.survey.prefix,
        )
        cut = f"[ddpctl: {wording.counted(result.dropped, 'more line')} dropped]\n" if result.dropped else ""
        return result.code, result.output.decode("utf-8", "backslashreplace") + cut

    with context.fleet.outlasting_stalls(config.job.peer_timeout):
        outcomes = split(context.fleet.attempt(run, roles.workers(config)))
    alike: dict[tuple[int, str], list[str]] = {}
    for name, answer in outcomes.answers.items():
        alike.setdefault(answer, []).append(name)
    results = tuple(CommandOutput(tuple(hosts), code, output) for (code, output), hosts in alike.items())
    return Executed(results, tuple(fold_findings(outcomes.findings)))


def _secrets(context: Context) -> Mapping[str, str | None]:
    """The job's secrets by name. A pod has them already, and None stands for the host's own variable."""
    if context.config.kubernetes:
        return dict.fromkeys(context.config.job.secrets)
    return context.secrets()

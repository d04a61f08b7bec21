"""Stopping a job."""

from collections.abc import Sequence

from launcher.config.model import Host
from launcher.contract.errors import DdpctlError, Unreachable, merge_errors
from launcher.contract.history import outlived
from launcher.contract.status import Stopped
from launcher.ops.context import Context
from launcher.plan import roles


def stop(context: Context, hosts: Sequence[Host] | None = None, run: str | None = None) -> Stopped:
    """Every host that can be reached is stopped, whatever becomes of the others."""
    results = context.fleet.attempt(
        lambda host, agent: agent.call("runs.stop", job=context.job, host=host.name, run=run),
        roles.members(context.config) if hosts is None else hosts,
    )
    answers = {name: result for name, result in results.items() if not isinstance(result, DdpctlError)}
    errors = [_not_stopped(result, bool(answers)) for result in results.values() if isinstance(result, DdpctlError)]
    for name, answer in answers.items():
        if answer["survivors"]:
            errors.append(DdpctlError(outlived(answer["survivors"])._replace(hosts=(name,))))
    if errors:
        raise merge_errors(errors)
    return Stopped(
        context.job,
        any(answer["was_running"] for answer in answers.values()),
        sum(answer["leftovers"] for answer in answers.values()),
    )


def _not_stopped(error: DdpctlError, others_stopped: bool) -> DdpctlError:
    others = "the other hosts are stopped; " * others_stopped
    remedy = f"{others}its ranks end after peer_timeout if it is cut off from them, or run `ddpctl stop` again"
    return Unreachable(
        *(f._replace(message=f"could not be stopped: {f.message}", remedy=remedy) for f in error.findings)
    )

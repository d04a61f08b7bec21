"""Stopping a job."""

from collections.abc import Sequence

from launcher.config.model import Host
from launcher.contract.errors import DdpctlError, Unreachable, merge_errors
from launcher.contract.history import outlived
from launcher.contract.status import Stopped
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs import elsewhere
from launcher.plan import roles


def stop(context: Context, hosts: Sequence[Host] | None = None, run: str | None = None) -> Stopped:
    """Stop the job on every host that can be reached, and then raise for the others."""
    listed = [host.name for host in roles.members(context.config)]
    results = context.fleet.attempt(
        lambda host, agent: agent.call(runs.stop, context.job, host.name, run, listed),
        roles.members(context.config) if hosts is None else hosts,
    )
    outcomes = split(results)
    answers = outcomes.answers
    errors = [_not_stopped(error, bool(answers)) for error in outcomes.errors.values()]
    for name, answer in answers.items():
        if answer.survivors:
            errors.append(DdpctlError(outlived(answer.survivors)._replace(hosts=(name,))))
    if errors:
        raise merge_errors(errors)
    if hosts is None:
        elsewhere.forget(context)
    return Stopped(
        context.job,
        any(answer.was_running for answer in answers.values()),
        sum(answer.leftovers for answer in answers.values()),
    )


def _not_stopped(error: DdpctlError, others_stopped: bool) -> DdpctlError:
    others = "the other hosts are stopped; " if others_stopped else ""
    remedy = f"{others}its ranks end after peer_timeout if it is cut off from them, or run `ddpctl stop` again"
    return Unreachable(
        *(f._replace(message=f"could not be stopped: {f.message}", remedy=remedy) for f in error.findings)
    )

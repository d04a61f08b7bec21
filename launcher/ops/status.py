"""Looking at runs."""

from functools import partial

from launcher.config.model import Host
from launcher.contract.errors import ConfigError, DdpctlError, Finding, merge_errors
from launcher.contract.history import View
from launcher.contract.plan import run_number
from launcher.contract.records import from_data
from launcher.contract.status import RunStatus
from launcher.diagnose.summary import Seen, summarise
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.agent import Agent


def status(context: Context, run: str | None = None) -> RunStatus:
    return judge(context, look(context, run, vitals=True))


def judge(context: Context, seen: Seen) -> RunStatus:
    def left_out(path: str) -> bool:
        from launcher.ops import code

        return code.left_out(context.config, path)

    return summarise(context.job, seen, left_out)


def look(context: Context, run: str | None = None, *, vitals: bool = False) -> Seen:
    """Every host's view of one run: by default, the latest that any of them knows."""

    def ask(wanted: str | None, host: Host, agent: Agent) -> View | None:
        return from_data(View, agent.call("runs.view", job=context.job, host=host.name, run=wanted, vitals=vitals))

    hosts = roles.members(context.config)
    seen = context.fleet.attempt(partial(ask, run), hosts)
    known = {name: view.plan for name, view in seen.items() if isinstance(view, View)}
    if not known:
        errors = [result for result in seen.values() if isinstance(result, DdpctlError)]
        if errors:
            raise merge_errors(errors)
        if run:
            raise ConfigError(Finding(f"{context.job} has no run {run} on these hosts", "list them with `ddpctl runs`"))
        return seen
    latest = max(known.values(), key=lambda plan: (run_number(plan.run), plan.created)).run
    behind = [host for host in hosts if host.name in known and known[host.name].run != latest]
    return {**seen, **context.fleet.attempt(partial(ask, latest), behind)}


def runs(context: Context) -> list[RunStatus]:
    """Oldest first."""
    results = context.fleet.attempt(
        lambda host, agent: [from_data(View, v) for v in agent.call("runs.views", job=context.job, host=host.name)],
        roles.members(context.config),
    )
    errors = {name: result for name, result in results.items() if isinstance(result, DdpctlError)}
    if len(errors) == len(results):
        raise merge_errors(list(errors.values()))
    context.warn([f._replace(severity="warning") for error in errors.values() for f in error.findings])
    by_run: dict[str, dict[str, View | DdpctlError | None]] = {}
    for name, views in results.items():
        for view in views if isinstance(views, list) else ():
            by_run.setdefault(view.plan.run, {**dict.fromkeys(results), **errors})[name] = view
    return [summarise(context.job, by_run[run]) for run in sorted(by_run, key=lambda run: (run_number(run), run))]

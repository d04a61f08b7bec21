"""Bringing back the hosts that return to a run, for as long as a controller is attached to it."""

import contextlib
import time
from collections.abc import Mapping

from launcher.config.model import Host
from launcher.contract.errors import DdpctlError, Finding, Refused, Unreachable
from launcher.contract.history import View
from launcher.contract.plan import Plan
from launcher.diagnose.returns import awaits_lost_hosts, may_rejoin, was_interrupted
from launcher.host.agent.calls import returns, runs
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.workload import Workload
from launcher.ops.outcomes import split
from launcher.ops.runs.logs import Reader

RETRY_PAUSE = 5.0
KEEPERS = 3  # hosts that keep all the plans


def keep_plans(context: Context, plans: Mapping[str, Plan], digest: str | None) -> None:
    """Leave every host's plan with the first few hosts, for one that is replaced by an empty machine."""
    run, launch = next(iter(plans.values())).run, returns.Launch(dict(plans), digest)
    keepers = [host for host in context.config.hosts if host.name in plans][:KEEPERS]
    kept = context.fleet.attempt(
        lambda host, agent: agent.call(returns.keep, run.job, host.name, run.run, launch), keepers
    )
    context.warn(split(kept).warnings)


class Returns:
    """Watches what a reader sees, and starts the supervisor again on a host that has come back."""

    def __init__(self, reader: Reader, workload: Workload) -> None:
        self._reader, self._context, self._workload = reader, reader.context, workload
        self._next_try: dict[str, float] = {}
        self._told: set[Finding] = set()

    def due(self) -> list[Host]:
        seen = self._reader.seen
        views = split(seen).answers
        if not views or len(seen) < len(self._reader.hosts):
            return []
        is_elastic = next(iter(views.values())).plan.policy.min_hosts is not None
        if not is_elastic and not awaits_lost_hosts(views):
            return []

        def is_due(name: str) -> bool:
            if isinstance(seen[name], Unreachable) or time.monotonic() < self._next_try.get(name, 0):
                return False
            return may_rejoin(name, views) if is_elastic else name not in views or was_interrupted(views[name])

        return [host for host in self._reader.hosts if is_due(host.name)]

    def bring_back(self) -> None:
        views = split(self._reader.seen).answers
        for host in self.due():
            try:
                self._bring_back(host, views)
            except DdpctlError as error:
                self._warn(host, error)
            self._next_try[host.name] = time.monotonic() + RETRY_PAUSE

    def _bring_back(self, host: Host, views: Mapping[str, View]) -> None:
        context, run = self._context, next(iter(views.values())).plan
        if run.policy.min_hosts is not None:
            from launcher.ops.launch.join import admit

            admit(context, host, sync=host.name not in views)
        elif not self._restart_supervisor(host, views):
            return
        if host.name not in views:
            self._reader.cursors.pop(host.name, None)  # its logs start again from the first line
        self._reader.seen[host.name] = context.fleet.agent(host).call(runs.view, context.job, host.name, run.run)

    def _restart_supervisor(self, host: Host, views: Mapping[str, View]) -> bool:
        """Returns False if the run was stopped meanwhile, or another controller is doing the same."""
        context, run = self._context, self._reader.run
        witnesses = [each for each in self._reader.hosts if each.name in views]
        wanted = context.fleet.attempt(
            lambda each, agent: agent.call(returns.is_wanted, context.job, each.name, run), witnesses
        )
        if not all(split(wanted).answers.values()):
            return False
        secrets, agent = self._workload.secrets(context), context.fleet.agent(host)
        try:
            claim = agent.call(runs.claim, context.job, host.name, wait=0.2)
            if not claim.granted or claim.live:
                return False
            plan = agent.call(runs.plan, context.job, host.name, run)
            launch = None if plan else self._recall(witnesses)
            if launch:
                plan = launch.plans[host.name]
                self._furnish(host, launch.project)
            assert plan
            hub = views.get(plan.run.hub_host)
            # Other hosts may still be down, and a hub that is up answers at once.
            policy = plan.run.policy._replace(join_timeout=None if hub and hub.alive else plan.run.policy.host_wait)
            context.note(f"{host.name} is back{', empty' if launch else ''}: starting its supervisor again")
            secrets = self._workload.keys(plan.run) | secrets
            agent.call(runs.launch, plan._replace(run=plan.run._replace(policy=policy)), secrets)
            if launch:
                agent.call(returns.keep, context.job, host.name, run, launch)
        finally:
            with contextlib.suppress(DdpctlError):
                agent.call(runs.release)
        return True

    def _recall(self, witnesses: list[Host]) -> returns.Launch:
        context = self._context
        for host in witnesses:
            if launch := context.fleet.agent(host).call(returns.recall, context.job, host.name, self._reader.run):
                return launch
        raise Refused(Finding("it has lost its plan, and no host that answers has a copy", _START_AGAIN))

    def _furnish(self, host: Host, digest: str | None) -> None:
        """Give an empty host the project that the run began with, and its environment."""
        context, workload = self._context, self._workload
        if not workload.has_project:
            raise Refused(Finding("it has lost its part of the model", _START_AGAIN))
        manifest = project.gather(context.config, [host], syncing=digest is not None)
        if manifest and manifest.digest != digest:
            message = "it has lost the project, which has changed on this machine since the run began"
            raise Refused(Finding(message, f"undo the changes, or {_START_AGAIN}"))
        project.send(context, [host], manifest)
        workload.install(context, [host], workload.needs(context, [host]))

    def _warn(self, host: Host, error: DdpctlError) -> None:
        for finding in error.findings:
            warning = Finding(
                f"it cannot be brought back yet: {finding.message}", finding.remedy, (host.name,), "warning"
            )
            if warning not in self._told:
                self._told.add(warning)
                self._context.listener(warning)


_START_AGAIN = "begin a new run with `ddpctl start --replace`"

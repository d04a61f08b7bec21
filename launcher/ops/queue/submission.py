"""The steps that a launch gains with --gpus, --wait or a sweep."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.plan import Plan, RunPlan, run_number
from launcher.contract.queue import noun
from launcher.host.agent.calls import copies, overview, runs
from launcher.ops.context import Context
from launcher.plan import queue, roles
from launcher.plan.network import Site
from launcher.plan.queue import Wish
from launcher.plan.queued_bridge import with_bridge
from launcher.project.sharing import checkpoints_out_of_reach


class Submission:
    def __init__(self, context: Context, wish: Wish, *, syncing: bool) -> None:
        config, copy = context.config, wish.wait and syncing
        queue.check_wish(config, wish)
        self.context = replace(context, config=queue.for_queue(config, copy=copy))
        self._wish = wish
        self._workdirs = {
            host.name: roles.workdir(config, host) for host in config.hosts if copy and queue.needs_a_copy(host)
        }
        self._origins: dict[str, str] = {}
        if wish.gpus:  # before the sync and the installs, and before --replace stops a run
            cards = context.fleet.each(lambda host, agent: agent.call(overview.cards), roles.workers(config))
            queue.refuse_if_too_large(config, cards, wish)

    @contextlib.contextmanager
    def copies_unlinked(self) -> Iterator[None]:
        """Let a sync see only the code in the run's copies, and then link the rest of each workdir into them."""
        self._link_copies(linked=False)
        yield
        self._link_copies(linked=True)

    def _link_copies(self, *, linked: bool) -> None:
        config = self.context.config
        skip = (".venv",) if config.job.setup else ()  # `uv sync` would point the user's own venv at the copy
        answers = self.context.fleet.each(
            lambda host, agent: agent.call(
                copies.link, self._workdirs[host.name], roles.workdir(config, host), linked, skip
            ),
            [host for host in config.hosts if host.name in self._workdirs],
        )
        self._origins = {name: answer.origin for name, answer in answers.items()}
        remedy = "let this user make symbolic links there, as Developer Mode does on Windows; or use absolute paths"
        for name, answer in answers.items():
            if answer.failed:
                message = f"the run will not find {wording.some(answer.failed)}, which cannot be linked into its copy"
                self.context.warn([Finding(message, remedy, (name,), "warning")])

    def require(self, sites: Sequence[Site]) -> None:
        queue.refuse_if_short(sites, self._wish)
        if self._wish.gpus and not self._wish.sweep:
            found = {site.name: site.survey.checkpoints or {} for site in sites if site.host.procs != 0}
            if warning := checkpoints_out_of_reach(self.context.config, found):
                self.context.warn([warning])

    def plans(self, plans: Mapping[str, Plan], sites: Sequence[Site]) -> tuple[RunPlan, dict[str, Plan]]:
        queued = queue.queue_plans(plans, sites, self._wish, self._origins)
        queued = with_bridge(queued, plans, self.context.config.job.bridge_port)
        unused = [site.host for site in sites if site.name not in queued]
        self.context.fleet.each(lambda host, agent: agent.call(runs.release), unused)
        run, host = next(iter(queued.values()))[:2]
        assert run.queue and host.units
        size = wording.counted(run.queue.gpus, noun(host.units.are_gpus))
        what = f"{wording.counted(run.queue.trials, 'trial')} of {size} each" if run.queue.sweep else size
        self.context.note(f"submitting {run.job} (run {run_number(run.run)}): {what}, from {wording.host_list(queued)}")
        if self._origins:
            self.context.note(f"it runs in {queue.COPIES}/{run.job} in the workdir, which keeps its code as it is now")
        return run, queued

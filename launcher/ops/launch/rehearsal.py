"""The part of a launch that is done while the run that it is to replace still goes on."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.contract.events import Event, Progress
from launcher.contract.facts import Memory, Survey
from launcher.host.agent.calls import memory
from launcher.host.agent.calls.memory import Held
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.network import choose_network
from launcher.ops.launch.preflight import Preflight, as_at_launch
from launcher.ops.launch.survey import survey, with_rendezvous_needs
from launcher.ops.launch.workload import Workload
from launcher.plan import roles
from launcher.plan.network import Site

_DRIFT = 0.05  # the share by which free memory changes from one reading to the next, with no cause


class Rehearsal:
    def __init__(self, context: Context, workload: Workload, *, syncing: bool, force: bool) -> None:
        self._context, self._workload = context, workload
        self._syncing, self._force = syncing, force
        self._planned: dict[str, Survey] = {}

    def run(self) -> None:
        """Raises what `plan` would raise. The launch itself gives the warnings.

        A server's packages and weights are also put on the hosts. The user's project is not: the live run uses it.
        """
        context, workload = self._context, self._workload
        quiet = replace(context, listener=self._only_progress)
        config, hosts = context.config, roles.members(context.config)
        needs = with_rendezvous_needs(config, hosts, workload.needs(quiet, hosts))
        pythons = (workload.find_pythons if workload.has_project else workload.install)(context, hosts, needs)
        sites = survey(quiet, hosts, needs, pythons)
        predicted = as_at_launch(quiet, sites, project.synced_workdirs(config, hosts) if self._syncing else {})
        preflight = Preflight(quiet, workload, predicted, needs)
        if not (self._force and preflight.passes_but_for_ports()):
            preflight.require()
        choose_network(quiet, sites)
        if workload.has_project:
            return
        sites = _once_stopped(context, sites)
        assignment = workload.assign(quiet, sites)
        with context.fleet.outlasting_stalls(config.job.peer_timeout):
            assignment.send_weights()
        self._planned = {site.name: site.survey for site in sites}

    def as_planned(self, sites: Sequence[Site]) -> list[Site]:
        """Gives the sites the memory that the rehearsal counted on, so that each host keeps the layers it was sent."""
        return [Site(site.host, steadied(site.survey, self._planned.get(site.name, site.survey))) for site in sites]

    def _only_progress(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._context.listener(event)


def _once_stopped(context: Context, sites: Sequence[Site]) -> list[Site]:
    names = [site.name for site in sites]
    held = context.fleet.each(
        lambda host, agent: agent.call(memory.held, context.job, host.name, names), [site.host for site in sites]
    )
    by_machine: dict[str, list[Held]] = {}
    for site in sites:
        by_machine.setdefault(site.survey.identity.machine, []).append(held[site.name])
    return [Site(site.host, freed(site.survey, by_machine[site.survey.identity.machine])) for site in sites]


def freed(facts: Survey, held: Sequence[Held]) -> Survey:
    """Adds what the live run holds on this machine to the free memory."""

    def plus(before: Memory, amount: int, *, known: bool) -> Memory:
        return Memory(before.total, min(before.total, before.available + amount) if known else before.total)

    if not any(one.processes for one in held):
        return facts
    # Metal's buffers count towards no process, and in a container or on Windows nvidia-smi names none.
    on_gpus = [use for one in held for use in one.on_gpus]
    gpus = tuple(
        gpu._replace(memory=plus(gpu.memory, sum(size for n, size in on_gpus if n == gpu.number), known=bool(on_gpus)))
        for gpu in facts.gpus
    )
    has_unified_memory = bool(facts.metal_limit) or any(not gpu.memory.total for gpu in facts.gpus)
    own = plus(facts.memory, sum(one.memory_bytes for one in held), known=not has_unified_memory)
    return facts._replace(memory=own, gpus=gpus, amd_gpus=tuple(plus(card, 0, known=False) for card in facts.amd_gpus))


def steadied(found: Survey, planned: Survey) -> Survey:
    """Takes each amount of free memory from `planned`, unless there is clearly less."""

    def choose(now: Memory, then: Memory) -> Memory:
        return then if now.available >= (1 - _DRIFT) * then.available else now

    before = {gpu.number: gpu.memory for gpu in planned.gpus}
    gpus = tuple(gpu._replace(memory=choose(gpu.memory, before.get(gpu.number, gpu.memory))) for gpu in found.gpus)
    amd_gpus = tuple(map(choose, found.amd_gpus, planned.amd_gpus))
    return found._replace(memory=choose(found.memory, planned.memory), gpus=gpus, amd_gpus=amd_gpus)

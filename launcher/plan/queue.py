"""What a launch asks of the hosts' GPUs, and whether they can give it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.config.model import Config, Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.facts import Gpu, Survey
from launcher.contract.plan import Plan
from launcher.contract.queue import MAX_TICKET, MAX_TRIALS, Candidate, Request, Ticket, Units, busy_units, noun
from launcher.plan import roles
from launcher.plan.network import Site

COPIES = ".ddpctl/queued"
_NAME = r"[A-Za-z_]\w*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}", re.ASCII)  # ${NAME} is a shell's, or Hydra's


@dataclass(frozen=True)
class Wish:
    gpus: int | None = None  # None: those that a plain launch would take
    wait: bool = False
    sweep: Mapping[str, tuple[str, ...]] | None = None


def check_wish(config: Config, wish: Wish) -> None:
    """Refuse what cannot work on any hosts."""
    findings = list(_sweep_problems(config, wish.sweep)) if wish.sweep is not None else []
    if wish.gpus is not None and wish.gpus < 1:
        findings.append(Finding(f"--gpus is {wish.gpus}", "ask for 1 or more"))
    fixed = {
        "[serve]": config.serve,
        "[api]": config.api,
        "[torchrun]": config.torchrun,
        'on_lost_host = "wait"': config.job.on_lost_host == "wait",
        "rdma": any(host.rdma for host in config.hosts),
    }
    if setting := next((name for name, value in fixed.items() if value), None):
        message = f"a job with {setting} needs hosts that are known at its launch, so it cannot be queued or placed"
        findings.append(Finding(message, "choose free GPUs from `ddpctl top`, and name them with -H and `devices`"))
    if findings:
        raise ConfigError(*findings)


def _sweep_problems(config: Config, sweep: Mapping[str, tuple[str, ...]]) -> Iterator[Finding]:
    programs = [host.program for host in roles.workers(config)]
    used = {name for each in programs for word in (*each.command, *each.args) for name in _PLACEHOLDER.findall(word)}
    if not sweep:
        yield Finding("a sweep needs values", "add --set NAME=A,B before the script, and put {NAME} in an argument")
    for name in sorted(used - sweep.keys()):
        yield Finding(
            f"an argument has {{{name}}}, but no --set gives its values", f"add --set {name}=A,B before the script"
        )
    for name, values in sweep.items():
        if not re.fullmatch(_NAME, name, re.ASCII):
            yield Finding(f"{name!r} cannot be a name in a sweep", "use letters, digits and _")
        elif not values or any("\0" in value for value in values):
            yield Finding(f"--set {name} has no value, or one with a NUL character", f"write --set {name}=A,B")
        elif name not in used:
            yield Finding(f"no argument has {{{name}}}, so its values would change nothing", f"add --{name} {{{name}}}")
    if (trials := math.prod(map(len, sweep.values()))) > MAX_TRIALS:
        yield Finding(f"the sweep has {trials:,} trials, and the limit is {MAX_TRIALS:,}", "split it into several")


def needs_a_copy(host: Host) -> bool:
    """Whether the host's workdir can change while the run waits: it is the project itself, or other jobs sync to it."""
    return host.procs != 0 and (host.local or host.workdir is not None)


def for_queue(config: Config, *, copy: bool) -> Config:
    """Adapt a job to ports that are chosen when it starts, and with `copy` to a folder that keeps its code."""
    hosts = tuple(
        replace(host, workdir=f"{host.workdir or '.'}/{COPIES}/{config.job.name}")
        if copy and needs_a_copy(host)
        else host
        for host in config.hosts
    )
    return replace(config, hosts=hosts, job=replace(config.job, master_port=None))


def usable_units(host: Host, survey: Survey) -> Units:
    """List the GPUs that the hosts file lets the job use. On a host without any, `procs` is the number of slots."""
    slots = range(roles.stated_procs(host) or 1)
    numbers = [gpu.number for gpu in roles.gpus_of(host, survey.gpus)] if survey.gpus else slots
    return Units(survey.occupancy.folder, tuple(numbers), bool(survey.gpus))


def plain_units(host: Host, survey: Survey) -> Units | None:
    """List what a launch without --gpus claims: a unit for each rank, or all that the job names or torchrun gets."""
    units = usable_units(host, survey)
    takes_all = host.one_rank or host.program.launcher or roles.gpu_names(host)
    numbers = units.numbers if takes_all else units.numbers[: roles.stated_procs(host)]
    return units._replace(numbers=numbers) if numbers and units.folder else None


def busy_gpus(sites: Sequence[Site]) -> Iterator[Finding]:
    for site in sites:
        units, occupancy = plain_units(site.host, site.survey), site.survey.occupancy
        if units and units.are_gpus:
            for text in busy_units(units, occupancy.claims, occupancy.processes):
                remedy = "pass --gpus N to take free GPUs, or --wait to queue for these"
                yield Finding(text, remedy, (site.name,), "warning")


def offered_units(sites: Sequence[Site], wish: Wish) -> dict[str, Units]:
    """Find each host's units. One that several hosts have in common, being one machine, counts for the first."""
    offered, seen = {}, set[tuple[str, str, int]]()
    for site in sites:
        units = usable_units(site.host, site.survey) if wish.gpus else plain_units(site.host, site.survey)
        if units:
            keys = {unit: (site.survey.identity.machine, units.folder, unit) for unit in units.numbers}
            offered[site.name] = units._replace(numbers=tuple(unit for unit in keys if keys[unit] not in seen))
            seen.update(keys.values())
    has_gpus = any(units.are_gpus and units.numbers for units in offered.values())
    # Asked for a number of GPUs, a job must not be given a slot on a CPU in place of one.
    return {
        name: units
        for name, units in offered.items()
        if units.numbers and (units.are_gpus or not (has_gpus and wish.gpus))
    }


def refuse_if_too_large(config: Config, cards: Mapping[str, Sequence[Gpu]], wish: Wish) -> None:
    """Refuse more GPUs than the hosts have, which needs no survey."""
    hosts = roles.workers(config)
    gpus = [len(roles.gpus_of(host, cards[host.name])) for host in hosts]
    slots = [roles.stated_procs(host) or 1 for host in hosts]
    _require_size(gpus if any(gpus) else slots, wish.gpus or 1, noun(any(gpus)), wish)


def _require_size(sizes: Sequence[int], wanted: int, unit: str, wish: Wish) -> None:
    asked = wording.counted(wanted, unit)
    hint = "" if unit == "GPU" else "; with no NVIDIA GPU, `procs` is the number of slots"
    if wish.sweep and wanted > max(sizes, default=0):
        message = f"a trial asks for {asked} on one host, but the largest has {max(sizes, default=0)}"
        raise Refused(Finding(message, f"lower --gpus{hint}"))
    if wanted > sum(sizes):
        raise Refused(Finding(f"the run asks for {asked}, but the hosts have {sum(sizes)}", f"lower --gpus{hint}"))


def _require_a_unit_for_each_rank(sites: Sequence[Site], offered: Mapping[str, Units]) -> None:
    """Without --gpus, a queued run must have the ranks of a plain one."""
    findings = []
    for site in sites:
        ranks = roles.stated_procs(site.host) or len(site.survey.gpus) or 1
        count = len(offered[site.name].numbers) if site.name in offered else 0
        if count < ranks:
            has = f"{wording.counted(ranks, 'rank')} and {wording.counted(count, 'GPU')} of its own"
            message = f"--wait gives each rank a GPU, but this host has {has}"
            findings.append(Finding(message, "add --gpus N, or lower `procs`", (site.name,)))
    if findings:
        raise Refused(*findings)


def refuse_if_short(sites: Sequence[Site], wish: Wish) -> None:
    offered = offered_units(sites, wish)
    if wish.gpus is None:
        _require_a_unit_for_each_rank(sites, offered)
    sizes = [len(units.numbers) for units in offered.values()]
    unit = noun(not offered or any(units.are_gpus for units in offered.values()))
    wanted = wish.gpus or sum(sizes)
    _require_size(sizes, wanted, unit, wish)
    if wish.wait:
        return
    free, reasons = 0, []
    for site in sites:
        if units := offered.get(site.name):
            _, claims, processes = site.survey.occupancy
            taken = {number for claim in claims if claim.ticket is None or claim.waits for number in claim.units}
            free += len(set(units.numbers) - taken - {process.gpu for process in processes})
            texts = busy_units(units, claims, processes)
            if waiting := [claim.job for claim in claims if claim.waits]:
                texts.append(f"the queue has {wording.some(waiting)}")
            reasons += [Finding(text, None, (site.name,)) for text in texts]
    if free < wanted:
        asked = wording.counted(wanted, unit)
        message = f"the run asks for {asked}, but {free} of {sum(sizes)} {'is' if free == 1 else 'are'} free"
        raise Refused(*reasons, Finding(message, "pass --wait to queue it, or lower --gpus"))


def queue_plans(
    plans: Mapping[str, Plan], sites: Sequence[Site], wish: Wish, origins: Mapping[str, str]
) -> dict[str, Plan]:
    """Turn the plans of a plain launch into those of a queued one. Each keeps one rank, as the model for all."""
    offered, run = offered_units(sites, wish), next(iter(plans.values())).run
    numbers = [claim.ticket.number for site in sites for claim in site.survey.occupancy.claims if claim.ticket]
    ticket = Ticket(min(max(numbers, default=0) + 1, MAX_TICKET), int(run.created * 1e6), run.run)
    candidates = {
        site.name: Candidate(plans[site.name].host.address, len(units.numbers), site.host.procs or len(units.numbers))
        for site in sites
        # A sweep's ticket would keep the GPUs of a host that is too small for a trial from everyone else.
        if (units := offered.get(site.name)) and not (wish.sweep and len(units.numbers) < (wish.gpus or 1))
    }
    gpus = wish.gpus or sum(candidate.units for candidate in candidates.values())
    sweep = dict(wish.sweep) if wish.sweep else None
    first = next(site for site in sites if site.name in candidates)
    run = run._replace(
        procs=dict.fromkeys(candidates, 0),
        hub=run.hub._replace(address=candidates[first.name].address, port=first.survey.probe_port),
        queue=Request(ticket, gpus, wish.wait, candidates, sweep, bool(run.policy.shared) and not sweep),
    )
    hosts = {name: plans[name].host for name in candidates}
    return {
        name: Plan(
            run,
            host._replace(
                processes=host.processes[:1], files={}, ports=(), units=offered[name], origin=origins.get(name)
            ),
        )
        for name, host in hosts.items()
    }

"""Planning a run and starting it."""

import contextlib
import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.contract import wording
from launcher.contract.errors import DdpctlError
from launcher.contract.plan import Plan, RunPlan, run_number
from launcher.host.agent.calls import runs
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.bridge import choose_route, make_certificate
from launcher.ops.launch.claim import claim, hold_for_launch
from launcher.ops.launch.preflight import Preflight
from launcher.ops.launch.record import diff_of, with_record, without_secrets
from launcher.ops.launch.rehearsal import Rehearsal
from launcher.ops.launch.returns import keep_plans
from launcher.ops.launch.survey import clear_ports_and_survey, evict_strangers, with_rendezvous_needs
from launcher.ops.launch.workload import Assignment, Workload
from launcher.ops.queue.submission import Submission
from launcher.ops.runs import elsewhere
from launcher.ops.runs.stop import stop
from launcher.plan import roles
from launcher.plan.bridge import Bridging, bridge_hosts, bridge_run
from launcher.plan.launch import Facts, plan_hosts, plan_run
from launcher.plan.network import Network, Site
from launcher.plan.queue import Wish, busy_gpus
from launcher.project.revision import read_in_background


@dataclass(frozen=True)
class Options:
    replace: bool = False
    force: bool = False
    sync: bool = True
    wish: Wish | None = None


def launch(context: Context, workload: Workload, options: Options) -> RunPlan:
    queued = Submission(context, options.wish, syncing=options.sync) if options.wish else None
    context = queued.context if queued else context
    config, hosts = context.config, roles.members(context.config)
    revision = read_in_background(config.project)
    with hold_for_launch(context):
        secrets = workload.secrets(context)
        manifest = project.gather(config, hosts, syncing=options.sync) if workload.has_project else None
        rehearsal = Rehearsal(context, workload, syncing=manifest is not None, force=options.force)
        claimed = claim(
            context, hosts, project.copies(config, hosts, manifest), replace=options.replace, rehearse=rehearsal.run
        )
        with queued.copies_unlinked() if queued else contextlib.nullcontext():
            project.send(context, claimed.to_sync, manifest)
        needs = with_rendezvous_needs(config, hosts, workload.needs(context, hosts))
        pythons = workload.install(context, hosts, needs)
        sites = clear_ports_and_survey(context, hosts, needs, pythons)
        if options.force and Preflight(context, workload, sites, needs).passes_but_for_ports():
            sites = [evict_strangers(context, site) for site in sites]
        preflight = Preflight(context, workload, sites, needs)
        preflight.require()
        if queued:
            queued.require(sites)
        else:
            context.warn(list(busy_gpus(sites)))
        network, bridging = choose_route(context, sites, needs)
        assignment = workload.assign(context, rehearsal.as_planned(sites))
        with context.fleet.outlasting_stalls(config.job.peer_timeout):
            assignment.send_weights()
        run, plans = make_plans(preflight, sites, network, assignment, claimed.number, bridging)
        plans = with_record(plans, config, revision(), secrets)
        if queued:
            run, plans = queued.plans(plans, sites)
        else:
            _announce(context, run, secrets)
        elsewhere.remember(context)
        diff = diff_of(config, revision(), manifest, secrets)
        start_supervisors(context, plans, workload.keys(run) | secrets, diff)
    if run.policy.host_wait is not None:
        keep_plans(context, plans, manifest.digest if manifest else None)
    return run


def make_plans(
    preflight: Preflight,
    sites: Sequence[Site],
    network: Network,
    assignment: Assignment,
    number: int,
    bridging: Bridging | None,
) -> tuple[RunPlan, dict[str, Plan]]:
    """Plan run `number` as a whole, and for each host."""
    config, etcd = preflight.context.config, preflight.etcd
    surveys = {site.name: site.survey for site in sites}
    facts = Facts(surveys, network, assignment.modules, etcd.path if etcd else None, assignment.files)
    run = plan_run(config, facts, f"{number:04}-{os.urandom(3).hex()}", os.urandom(16).hex(), time.time())
    if bridging:
        run = bridge_run(run, bridging)
        return run, bridge_hosts(plan_hosts(config, facts, run), bridging, make_certificate())
    return run, plan_hosts(config, facts, run)


def _announce(context: Context, run: RunPlan, secrets: Mapping[str, str]) -> None:
    ranks = wording.counted(sum(run.procs.values()), "rank")
    hosts = wording.counted(len(roles.workers(context.config)), "host")
    programs = dict.fromkeys(host.program for host in roles.workers(context.config) if host.program.given)
    shown = [shlex.join(without_secrets(program.words, secrets)) for program in programs]
    command = f": {wording.some(shown)}" if shown else ""
    context.note(f"starting {run.job} (run {run_number(run.run)}): {ranks} on {hosts}, master {run.master}{command}")


def start_supervisors(context: Context, plans: Mapping[str, Plan], secrets: Mapping[str, str], diff: str = "") -> None:
    """Start all supervisors, or stop them all. No rank starts until the hub has heard from every one."""
    hosts = [host for host in context.config.hosts if host.name in plans]
    diffs = {hosts[0].name: diff}
    try:
        context.fleet.each(
            lambda host, agent: agent.call(runs.launch, plans[host.name], secrets, diffs.get(host.name, "")), hosts
        )
    except BaseException:
        context.fleet.settle()
        with contextlib.suppress(DdpctlError):
            stop(context, hosts, plans[hosts[0].name].run.run)
        raise

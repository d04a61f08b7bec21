"""Planning a run and starting it."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import DdpctlError, raise_on_errors
from launcher.contract.plan import Plan, RunPlan, run_number
from launcher.diagnose.checks import check_programs, check_sites
from launcher.ops import code
from launcher.ops.claim import claim
from launcher.ops.context import Context
from launcher.ops.network import choose_network
from launcher.ops.rendezvous import check_rendezvous
from launcher.ops.stop import stop
from launcher.ops.survey import evict_strangers, port_findings, survey, with_rendezvous_needs
from launcher.ops.workload import Workload
from launcher.plan import roles
from launcher.plan.launch import Facts, plan_hosts, plan_run
from launcher.plan.network import Site


@dataclass(frozen=True)
class Options:
    replace: bool = False
    force: bool = False
    sync: bool = True
    dry: bool = False  # only plan: claim, send, install and end nothing


def launch(context: Context, workload: Workload, options: Options) -> RunPlan:
    try:
        secrets = workload.secrets(context)
        plans = prepare(context, workload, options)
        run = next(iter(plans.values())).run
        ranks = wording.counted(sum(run.procs.values()), "rank")
        where = f"{ranks} on {wording.counted(len(roles.workers(context.config)), 'host')}"
        context.note(f"starting {run.job} (run {run_number(run.run)}): {where}, master {run.master}")
        start_supervisors(context, plans, secrets)
    except BaseException:
        context.fleet.disconnect()  # which lets go of claims and ports
        raise
    return run


def prepare(context: Context, workload: Workload, options: Options) -> dict[str, Plan]:
    config, hosts = context.config, roles.members(context.config)
    manifest = code.gather(config, hosts, syncing=options.sync) if workload.has_project else None
    number = 0
    if not options.dry:
        number = claim(context, hosts, replace=options.replace)
        code.send(context, hosts, manifest)
    sites = check_hosts(context, hosts, workload, options, about_to_sync=options.dry and manifest is not None)
    etcd = check_rendezvous(context, sites)
    network, findings = choose_network(context, sites)
    context.warn(findings)
    raise_on_errors(findings)
    shipped = workload.stage(context, sites, dry=options.dry)
    facts = Facts({site.name: site.survey for site in sites}, network, shipped, etcd)
    run = plan_run(config, facts, f"{number:04}-{os.urandom(3).hex()}", os.urandom(16).hex(), time.time())
    return plan_hosts(config, facts, run)


def check_hosts(
    context: Context, hosts: Sequence[Host], workload: Workload, options: Options, *, about_to_sync: bool = False
) -> list[Site]:
    config = context.config
    needs = with_rendezvous_needs(config, hosts, workload.needs(context, hosts))
    pythons = workload.pythons(context, hosts, needs, dry=options.dry)
    sites = survey(context, hosts, needs, clear=not options.dry, pythons=pythons)
    findings = list(check_sites(config, sites, needs))
    if workload.has_project:
        unsent = code.synced_workdirs(config, hosts) if about_to_sync else {}
        findings += check_programs([site for site in sites if site.name not in unsent or not code.brings(config, site)])
    context.warn(findings)
    if options.force and all(finding.severity != "error" for finding in findings):
        sites = [evict_strangers(context, site) for site in sites]
    raise_on_errors([*findings, *port_findings(sites, context.job if options.dry else None)])
    return sites


def start_supervisors(context: Context, plans: Mapping[str, Plan], secrets: Mapping[str, str]) -> None:
    """No rank starts until the hub has heard from every supervisor, so a failure here leaves nothing half started."""
    hosts = [host for host in context.fleet.hosts if host.name in plans]
    try:
        context.fleet.each(lambda host, agent: agent.call("runs.launch", plan=plans[host.name], secrets=secrets), hosts)
    except BaseException:
        context.fleet.settle()
        with contextlib.suppress(DdpctlError):
            stop(context, hosts, plans[hosts[0].name].run.run)
        raise

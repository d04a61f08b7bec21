"""What a start would do."""

from collections.abc import Mapping
from typing import Any

from launcher.contract.plan import Plan, ProcessPlan, RunPlan
from launcher.contract.records import to_data
from launcher.contract.sources import rank_of
from launcher.ops.context import Context
from launcher.ops.launch import project
from launcher.ops.launch.bridge import choose_route
from launcher.ops.launch.claim import hold_for_checks
from launcher.ops.launch.preflight import Preflight, as_at_launch
from launcher.ops.launch.start import make_plans
from launcher.ops.launch.survey import survey, with_rendezvous_needs
from launcher.ops.launch.workload import Workload
from launcher.plan import roles


def plan(context: Context, workload: Workload) -> dict[str, Any]:
    config, hosts = context.config, roles.members(context.config)
    with hold_for_checks(context):
        workload.secrets(context)  # a plan shows no secret's value, but refuses a missing one as a start does
        manifest = project.gather(config, hosts, syncing=True) if workload.has_project else None
        needs = with_rendezvous_needs(config, hosts, workload.needs(context, hosts))
        sites = survey(context, hosts, needs, workload.find_pythons(context, hosts, needs))
        synced = project.synced_workdirs(config, hosts) if manifest else {}
        preflight = Preflight(context, workload, as_at_launch(context, sites, synced), needs)
        preflight.require()
        network, bridging = choose_route(context, sites, needs)
        run, plans = make_plans(preflight, sites, network, workload.assign(context, sites), 0, bridging)
    return _as_data(context, run, plans)


def _as_data(context: Context, run: RunPlan, plans: Mapping[str, Plan]) -> dict[str, Any]:
    return {
        "job": run.job,
        "master": to_data(run.master),
        "world_size": sum(run.procs.values()),
        "bridge": to_data(run.bridge),
        "secrets": list(context.config.job.secrets),
        "hosts": [_host(host.name, plans.get(host.name)) for host in context.config.hosts],
        "ranks": [
            {"rank": rank, **_describe(each, process)} for each in plans.values() for rank, process in _ranks(each)
        ],
        "services": [
            {"name": process.source, **_describe(each, process)}
            for each in plans.values()
            for process in _services(each)
        ],
    }


def _host(name: str, plan: Plan | None) -> dict[str, Any]:
    host = plan and plan.host
    return {
        "name": name,
        "address": host and host.address,
        "interface": host and host.interface,
        "workdir": host and host.workdir,
        "ranks": [rank for rank, _ in _ranks(plan)] if plan else [],
        "path_first": list(host.path_first) if host else [],
    }


def _ranks(plan: Plan) -> list[tuple[int, ProcessPlan]]:
    return [(rank, process) for process in plan.host.processes if (rank := rank_of(process.source)) is not None]


def _services(plan: Plan) -> list[ProcessPlan]:
    return [process for process in plan.host.processes if rank_of(process.source) is None]


def _describe(plan: Plan, process: ProcessPlan) -> dict[str, Any]:
    first_attempt = {name: f"{start}0" for name, start in (process.per_attempt or {}).items()}
    env = {**(plan.host.defaults or {}), **process.env, **first_attempt}
    return {"host": plan.host.name, "command": list(process.argv), "env": env}

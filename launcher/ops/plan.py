"""What a start would do."""

from typing import Any

from launcher.contract.plan import Plan
from launcher.contract.records import to_data
from launcher.ops.context import Context
from launcher.ops.launch import Options, prepare
from launcher.ops.workload import Workload


def plan(context: Context, workload: Workload) -> dict[str, Any]:
    try:
        workload.secrets(context)
        plans = prepare(context, workload, Options(dry=True))
    finally:
        context.fleet.disconnect()
    run = next(iter(plans.values())).run
    processes = [_describe(each, index) for each in plans.values() for index in range(len(each.host.processes))]
    return {
        "job": run.job,
        "master": to_data(run.master),
        "world_size": sum(run.procs.values()),
        "secrets": list(context.config.job.secrets),
        "hosts": [_host(host.name, plans.get(host.name)) for host in context.config.hosts],
        "ranks": [{"rank": int(each.pop("name")), **each} for each in processes if each["name"].isdigit()],
        "services": [each for each in processes if "name" in each],
    }


def _host(name: str, plan: Plan | None) -> dict[str, Any]:
    host = plan and plan.host
    return {
        "name": name,
        "address": host and host.address,
        "interface": host and host.interface,
        "workdir": host and host.workdir,
        "ranks": [int(process.source) for process in host.processes if process.source.isdigit()] if host else [],
        "path_first": list(host.path_first) if host else [],
    }


def _describe(plan: Plan, index: int) -> dict[str, Any]:
    process = plan.host.processes[index]
    first_attempt = {name: f"{start}0" for name, start in (process.per_attempt or {}).items()}
    env = {**(plan.host.defaults or {}), **process.env, **first_attempt}
    return {"name": process.source, "host": plan.host.name, "command": list(process.argv), "env": env}

"""A real all-reduce on all hosts, run as a small job of its own beside the user's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from launcher.config.model import Host, Logs, Program
from launcher.contract import wording
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Event, Lines, Note
from launcher.contract.status import Checkup, Measurement
from launcher.diagnose.checks import Needs, has_torch
from launcher.ops.context import Context
from launcher.ops.launch import Options, launch
from launcher.ops.logs import Reader
from launcher.ops.stop import stop
from launcher.ops.watch import watch
from launcher.ops.workload import Workload, built_pythons
from launcher.plan import roles
from launcher.plan.network import Site

MARK = "collective "
IDLE_SHARE = 0.9  # of a GPU's memory is free, if nothing but a desktop uses it


class _AllReduce(Workload):
    has_project = False

    def __init__(self, pythons: Pythons) -> None:
        self._pythons = pythons

    def secrets(self, context: Context) -> dict[str, str]:
        return {}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        return {host.name: ("torch",) for host in hosts}

    def pythons(self, context: Context, hosts: Sequence[Host], needs: Needs, *, dry: bool) -> Pythons:
        return self._pythons

    def stage(self, context: Context, sites: Sequence[Site], *, dry: bool) -> Mapping[str, tuple[str, ...]]:
        if unbuilt := tuple(site.name for site in sites if not has_torch(site)):
            raise Refused(Finding("the job's environment is not set up yet", "launch the job once", unbuilt))
        # NCCL takes memory on every GPU, and could push a running job over the edge.
        gpus = [gpu for site in sites for gpu in roles.gpus_of(site.host, site.survey.gpus)]
        busy = any(gpu.memory.available < IDLE_SHARE * gpu.memory.total for gpu in gpus)
        return {site.name: ("launcher.host.programs.collective", *["--cpu"] * busy) for site in sites}


def check_collective(context: Context) -> Checkup:
    config = context.config
    pythons = built_pythons(context, roles.workers(config))
    results: list[tuple[Lines, dict[str, float]]] = []

    def listen(event: Event) -> None:
        if isinstance(event, Lines):
            own = [line for line in event.text.splitlines() if line.startswith(MARK)]
            results.extend((event, json.loads(line.removeprefix(MARK))) for line in own)
        elif not isinstance(event, Note):
            context.listener(event)

    hosts = tuple(replace(h, program=Program(), workdir=roles.workdir(config, h)) for h in roles.workers(config))
    job = replace(
        config.job, name=f"{context.job}.test", master_port=None, max_restarts=0, hang_after=90, on_hang="stop"
    )
    own = replace(config, hosts=hosts, job=job, logs=Logs(keep_runs=3), api=None, serve=None, torchrun=None)
    trial = Context(own, context.fleet, listen)
    run = launch(trial, _AllReduce(pythons), Options(replace=True))
    try:
        status = watch(Reader(trial, run.run, hosts), until_up=False)
    except KeyboardInterrupt:
        stop(trial, run=run.run)
        raise

    world = sum(run.procs.values())
    findings = []
    if status.state != "succeeded":
        cause = status.cause
        message = f"the all-reduce failed: {cause.headline}: {cause.summary}" if cause else "the all-reduce was stopped"
        remedy = (cause and cause.remedy) or "run `ddpctl doctor`"
        findings.append(Finding(message, remedy, (cause.host,) if cause and cause.host else ()))
    measurements = []
    for backend in dict.fromkeys(result["backend"] for _, result in results):
        own_results = [(lines, result) for lines, result in results if result["backend"] == backend]
        wrong = tuple(dict.fromkeys(lines.host for lines, result in own_results if not result["right"]))
        if wrong:
            findings.append(
                Finding(f"the {backend} all-reduce gave a wrong sum", "suspect its memory or network card", wrong)
            )
        seconds, size = max(result["seconds"] for _, result in own_results), own_results[0][1]["bytes"]
        detail = f"{wording.size(size)} on {wording.counted(world, 'rank')} in {seconds * 1000:.0f} ms"
        value = {"ranks": len(own_results), "bytes": size, "seconds": seconds}
        measurements.append(
            Measurement(f"all-reduce ({backend})", not wrong and len(own_results) == world, detail, value)
        )
    return Checkup(tuple(findings), tuple(measurements))

"""A real all-reduce on all hosts, run as a small job of its own beside the user's."""

import json
from collections.abc import Sequence
from dataclasses import replace

from launcher.config.model import Host, Logs, Program
from launcher.contract import wording
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding, Refused
from launcher.contract.events import Event, Lines, Note
from launcher.contract.plan import RunPlan
from launcher.contract.status import Checkup, Measurement
from launcher.diagnose.checks import Needs, has_torch
from launcher.ops.context import Context
from launcher.ops.launch.start import Options, launch
from launcher.ops.launch.workload import Assignment
from launcher.ops.runs.logs import Reader
from launcher.ops.runs.stop import stop
from launcher.ops.runs.watch import watch
from launcher.ops.workloads import built_pythons
from launcher.plan import roles
from launcher.plan.network import Site

MARK = "collective "
IDLE_SHARE = 0.9  # of a GPU's memory is free, if nothing but a desktop uses it


class _AllReduce:
    has_project = False

    def __init__(self, pythons: Pythons) -> None:
        self._pythons = pythons

    def secrets(self, context: Context) -> dict[str, str]:
        return {}

    def keys(self, run: RunPlan) -> dict[str, str]:
        return {}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        return {host.name: ("torch",) for host in hosts}

    def find_pythons(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        return self._pythons

    def install(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        """Install nothing: the check uses the job's environments as they are."""
        return self._pythons

    def assign(self, context: Context, sites: Sequence[Site]) -> Assignment:
        if unbuilt := tuple(site.name for site in sites if not has_torch(site)):
            raise Refused(Finding("the job's environment is not set up yet", "launch the job once", unbuilt))
        # NCCL takes memory on every GPU, and a running job could then run out of it.
        gpus = [gpu for site in sites for gpu in roles.gpus_of(site.host, site.survey.gpus)]
        busy = any(gpu.memory.available < IDLE_SHARE * gpu.memory.total for gpu in gpus)
        flags = ("--cpu",) if busy else ()
        return Assignment({site.name: ("launcher.host.programs.collective", *flags) for site in sites})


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
    job = replace(config.job, name=f"{context.job}.test", master_port=None, hang_after=90, on_hang="stop")
    # The check must not touch the job's checkpoints, wait for a lost host, or announce that the job has ended.
    job = replace(job, max_restarts=0, shared=(), on_lost_host="fail", on_exit=())
    if config.serve or config.torchrun or any(host.program.launcher for host in config.hosts):
        job = replace(job, collectives="native")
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
    for backend in dict.fromkeys(str(result["backend"]) for _, result in results):
        own_results = [(lines, result) for lines, result in results if str(result["backend"]) == backend]
        wrong = tuple(dict.fromkeys(lines.host for lines, result in own_results if not result["right"]))
        if wrong:
            findings.append(
                Finding(f"the {backend} all-reduce gave a wrong sum", "suspect its memory or network card", wrong)
            )
        seconds, size = max(result["seconds"] for _, result in own_results), own_results[0][1]["bytes"]
        detail = f"{wording.size(size)} on {wording.counted(world, 'rank')} in {seconds * 1000:.0f} ms"
        value = {"ranks": len(own_results), "bytes": size, "seconds": seconds}
        carrier = backend if run.bridge is None else "bridge" if backend == "gloo" else f"bridge, {backend}"
        measurements.append(
            Measurement(f"all-reduce ({carrier})", not wrong and len(own_results) == world, detail, value)
        )
    return Checkup(tuple(findings), tuple(measurements))

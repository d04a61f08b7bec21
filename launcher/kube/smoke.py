"""The smoke test, on two nodes by default: DNS, the port, then a collective."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Config
from launcher.contract import pods as notes
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.events import Event, Lines, Listener, Note
from launcher.contract.status import Checkup, Measurement
from launcher.host.programs import collective
from launcher.kube import objects
from launcher.kube.cause import find_cause
from launcher.kube.kubectl import Kubectl
from launcher.kube.manifests import merge, own_program, render
from launcher.kube.names import labels, object_name, smoke_name
from launcher.kube.snapshot import Snapshot, take_snapshot
from launcher.kube.watch import CannotStart, Watch

_LONGEST_WAIT = 600.0


def smoke_test(kubectl: Kubectl, config: Config, cluster: Kubernetes, listener: Listener) -> Checkup:
    name = smoke_name(object_name(config.job.name))
    log: list[Lines] = []
    nodes: dict[int, str] = {}
    problems: list[Finding] = []

    def keep(event: Event) -> None:
        if isinstance(event, Lines):
            log.append(event)
        else:
            listener(event)

    def note_nodes(snapshot: Snapshot) -> bool:
        nodes.update({index: pod.node for index, pod in snapshot.latest.items() if pod.node and pod.has_log})
        return False

    objects.remove(kubectl, [name], config.job.stop_grace)
    objects.create(kubectl, render(*_small_job(config, cluster, name), name, []))
    listener(Note(f"created the Job {name}: {wording.counted(cluster.test_nodes, 'pod')}"))
    try:
        first = take_snapshot(kubectl, name)
        if last := first and Watch(kubectl, keep).run(first, note_nodes):
            note_nodes(last)
            if last.end == "failed":
                cause = find_cause(last)
                problems.append(Finding(f"{cause.headline}: {cause.summary}", cause.remedy))
    except CannotStart as error:
        problems += error.findings
    finally:
        objects.remove(kubectl, [name], config.job.stop_grace)
    return _judge(log, list(nodes.values()), cluster, problems)


def _small_job(config: Config, cluster: Kubernetes, name: str) -> tuple[Config, Kubernetes]:
    """The user's own image, GPUs, env and placement, with an all-reduce for a program."""
    program = own_program(collective.__name__, *(() if cluster.gpus else ("--cpu",)))
    job = replace(config.job, program=program, secrets=(), max_restarts=0, hang_after=180, on_hang="stop")
    peer = {"labelSelector": {"matchLabels": labels(name)}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": peer}]}
    pod = merge({"affinity": {"podAntiAffinity": apart}}, cluster.pod)
    small = replace(
        cluster,
        nodes=cluster.test_nodes,
        start_timeout=min(cluster.start_timeout, _LONGEST_WAIT),
        workdir=None,
        pod=pod,
    )
    return replace(config, job=job, api=None, serve=None), small


def _judge(log: Sequence[Lines], nodes: Sequence[str], cluster: Kubernetes, problems: Sequence[Finding]) -> Checkup:
    """The test's rows, from the pods' lines. `nodes` are those that the pods ran on."""
    size, backend = cluster.test_nodes, "nccl" if cluster.gpus else "gloo"
    said = [(lines.host, line) for lines in log for line in lines.text.splitlines()]

    def from_all(start: str) -> str | None:
        found = {host: line for host, line in said if line.startswith(start)}
        return next(iter(found.values())) if len(found) >= size - 1 else None

    steps = {"pods": f"on {wording.some(sorted(set(nodes)))}" if len(nodes) == size else None}
    if size > 1:  # pod 0 does not note that it found itself
        steps |= {"dns": from_all(notes.FOUND), "port": from_all(notes.REACHED)}
    rows: list[Measurement] = []
    for name, detail in steps.items():
        rows.append(Measurement(name, bool(detail), detail or _no_result(rows)))
    results = [json.loads(line.removeprefix(collective.MARK)) for _, line in said if line.startswith(collective.MARK)]
    own = [result for result in results if result["backend"] == backend]
    problems = problems or _check_sums(results, own, size * cluster.ranks_per_node)
    if problems:
        rows.append(Measurement("all-reduce", False, _no_result(rows)))
    else:
        seconds, total = max(result["seconds"] for result in own), own[0]["bytes"]
        value = {"backend": backend, "ranks": len(own), "bytes": total, "seconds": seconds}
        detail = f"{backend}, {len(own)} ranks, {wording.size(total)} in {seconds * 1000:.0f} ms"
        rows.append(Measurement("all-reduce", True, detail, value))
    if len(nodes) > 1 and len(set(nodes)) == 1:
        remedy = "run it again when two nodes have room"
        message = f"all pods ran on {nodes[0]}, so the network between nodes was not tested"
        problems = [*problems, Finding(message, remedy, severity="warning")]
    return Checkup(tuple(problems), tuple(rows))


def _check_sums(results: Sequence[dict[str, Any]], wanted: Sequence[dict[str, Any]], ranks: int) -> list[Finding]:
    """`wanted` are those of the `results` that came through the backend that the job will use."""
    if not all(result["right"] for result in results):
        return [Finding("the all-reduce gave a wrong sum", "suspect the nodes' memory or network cards")]
    if results and not wanted:
        return [Finding("torch in the pods cannot use their GPUs with NCCL", "use an image with a CUDA build of torch")]
    return [] if len(wanted) == ranks else [Finding("the test's pods gave no result", "run `ddpctl doctor`")]


def _no_result(earlier: Sequence[Measurement]) -> str:
    return "failed" if all(row.ok for row in earlier) else "not tried"

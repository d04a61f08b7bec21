"""The smoke test, on two nodes by default: DNS, the port, then a collective."""

import json
from collections.abc import Sequence
from dataclasses import replace

from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Config, Program
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.events import Event, Lines, Listener, Note
from launcher.contract.status import Checkup, Measurement
from launcher.kube import objects
from launcher.kube.archives import runtime
from launcher.kube.cause import find_cause
from launcher.kube.kubectl import Kubectl
from launcher.kube.manifests import RUNTIME, merge, render
from launcher.kube.names import labels, object_name, smoke_name
from launcher.kube.pod import records
from launcher.kube.pod.smoke import RESULT
from launcher.kube.snapshot import Snapshot, take_snapshot
from launcher.kube.watch import CannotStart, Watch

_LONGEST_WAIT = 600.0


def smoke_test(kubectl: Kubectl, config: Config, cluster: Kubernetes, listener: Listener) -> Checkup:
    name = smoke_name(object_name(config.job.name))
    log: list[Lines] = []
    nodes: dict[int, str] = {}
    problems: list[Finding] = []

    def keep(event: Event) -> None:
        log.append(event) if isinstance(event, Lines) else listener(event)

    def note_nodes(snapshot: Snapshot) -> bool:
        nodes.update({index: pod.node for index, pod in snapshot.latest.items() if pod.node and pod.has_log})
        return False

    objects.remove(kubectl, [name], config.job.stop_grace)
    objects.create(kubectl, render(*_small_job(config, cluster, name), name, runtime(), []))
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
    return _judge(log, list(nodes.values()), cluster.test_nodes, problems)


def _small_job(config: Config, cluster: Kubernetes, name: str) -> tuple[Config, Kubernetes]:
    """The user's own image, GPUs, env and placement, with an all-reduce for a program."""
    program = Program(RUNTIME, args=("smoke", "nccl" if cluster.gpus else "gloo"))
    job = replace(config.job, program=program, secrets=(), max_restarts=0)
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
    return replace(config, job=job, api=None), small


def _judge(log: Sequence[Lines], nodes: Sequence[str], size: int, problems: Sequence[Finding]) -> Checkup:
    """`nodes` are those that the pods ran on."""
    said = [(lines.host, line) for lines in log for line in lines.text.splitlines()]

    def from_all(start: str, hosts: int = size - 1) -> str | None:
        found = {host: line for host, line in said if line.startswith(start)}
        return next(iter(found.values())) if len(found) >= hosts else None

    steps = {"pods": f"on {wording.some(sorted(set(nodes)))}" if len(nodes) == size else None}
    if size > 1:  # pod 0 does not note that it found itself
        steps |= {"dns": from_all(records.FOUND), "port": from_all(records.REACHED)}
    rows: list[Measurement] = []
    for name, detail in steps.items():
        rows.append(Measurement(name, bool(detail), detail or _no_result(rows)))
    if (line := from_all(RESULT, size)) and not problems:
        result = json.loads(line.removeprefix(RESULT))
        took = f"{wording.size(result['bytes'])} in {result['seconds'] * 1000:.0f} ms"
        rows.append(Measurement("all-reduce", True, f"{result['backend']}, {result['ranks']} ranks, {took}", result))
    else:
        rows.append(Measurement("all-reduce", False, _no_result(rows)))
        problems = problems or [Finding("the test's pods gave no result", "run `ddpctl doctor`")]
    if len(nodes) > 1 and len(set(nodes)) == 1:
        remedy = "run it again when two nodes have room"
        message = f"all pods ran on {nodes[0]}, so the network between nodes was not tested"
        problems = [*problems, Finding(message, remedy, severity="warning")]
    return Checkup(tuple(problems), tuple(rows))


def _no_result(earlier: Sequence[Measurement]) -> str:
    return "failed" if all(row.ok for row in earlier) else "not tried"

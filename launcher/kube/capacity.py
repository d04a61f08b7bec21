"""How many of a job's pods the nodes have GPUs for. Pure."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from launcher.kube.names import JOB_LABEL, Object
from launcher.kube.snapshot import condition


class Node(NamedTuple):
    name: str
    gpus: int
    free: int
    barred: str | None  # why it takes none of the job's pods


def survey(nodes: Sequence[Object], pods: Sequence[Object], job: Object, resource: str) -> list[Node]:
    """Each node's GPUs. Those of the job's own pods count as free. Affinity rules are not read."""
    used: Counter[str] = Counter()
    for pod in pods:
        owner = (pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(JOB_LABEL))
        if owner != (job["metadata"]["namespace"], job["metadata"]["name"]):
            limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
            used[pod["spec"].get("nodeName", "")] += sum(_count(limit.get(resource, "0")) for limit in limits)
    found = []
    for node in nodes:
        name, gpus = node["metadata"]["name"], _count(node["status"].get("allocatable", {}).get(resource, "0"))
        found.append(
            Node(name, gpus, max(0, gpus - used[name]), _barred(node, job["spec"]["template"]["spec"], resource))
        )
    return found


def _count(quantity: str) -> int:
    """Read a quantity. Kubernetes writes 1000 shares of a GPU as 1k."""
    return int(quantity.replace("k", "000"))


def _barred(node: Object, spec: Object, resource: str) -> str | None:
    if not condition(node, "Ready"):
        return "not ready"
    if node["spec"].get("unschedulable"):
        return "cordoned"
    if not spec.get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items():
        return "not matching node_selector"
    for taint in node["spec"].get("taints", ()):
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in spec.get("tolerations", ())):
            # Managed clusters add this one toleration to every pod that asks for GPUs.
            if taint["key"] == resource:
                continue
            return f"tainted with {taint['key']}"
    return None


def _tolerates(toleration: Object, taint: Object) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint["key"])
    return (toleration.get("key"), toleration.get("value", "")) == (taint["key"], taint.get("value", ""))

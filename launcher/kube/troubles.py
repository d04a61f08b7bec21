"""Why a pod is Pending or dead, in Kubernetes' words and with a remedy."""

import re
from typing import NamedTuple

from launcher.kube.names import Object
from launcher.kube.snapshot import Pod, Snapshot, condition

_PULL = "check `image`, and `image_pull_secrets` for a private registry"
_REMEDIES = {
    "Unschedulable": "wait for free nodes, or lower `nodes`, `gpus` or `resources`; `ddpctl doctor` counts free GPUs",
    **dict.fromkeys(("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"), _PULL),
    **dict.fromkeys(("CreateContainerConfigError", "FailedMount"), "create what is missing, or correct [kubernetes]"),
    "FailedCreate": "correct [kubernetes], or ask the cluster's administrator",
    "OOMKilled": "raise the memory in `resources`, or use less; files in /dev/shm count too",
    **dict.fromkeys(("StartError", "ContainerCannotRun"), "set `python` in [defaults] to its path in the image"),
    "Evicted": "ask for more in `resources`, or set max_restarts to have the pod replaced",
}
_PERMANENT = re.compile(r"not found|manifest unknown|does not exist|denied|unauthorized|forbidden", re.IGNORECASE)
REPLACE = "set max_restarts in [job] to have a lost pod replaced"


class Trouble(NamedTuple):
    reason: str
    message: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}" if self.message else self.reason

    @property
    def remedy(self) -> str | None:
        return _REMEDIES.get(self.reason)

    @property
    def hopeless(self) -> bool:
        """Whether waiting cannot help. It can with a full cluster, or with a registry that is down."""
        if self.reason in ("ErrImagePull", "ImagePullBackOff"):
            return bool(_PERMANENT.search(self.message))
        return self.reason in ("InvalidImageName", "ErrImageNeverPull")


def why_pending(snapshot: Snapshot, index: int) -> Trouble | None:
    pod = snapshot.latest.get(index)
    if not pod:
        suspended = snapshot.job["spec"].get("suspend")
        return Trouble("Suspended", "the Job waits to be admitted") if suspended else _warning(snapshot, snapshot.job)
    if pod.phase != "Pending":
        return None
    if unscheduled := condition(pod.data, "PodScheduled", "False"):
        # What follows is the scheduler's account of its search for pods to evict.
        message = re.split(r" (no new claims|preemption:)", unscheduled.get("message", ""))[0]
        return Trouble(unscheduled.get("reason", "Unschedulable"), message)
    status = pod.data["status"]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
            return Trouble(waiting["reason"], waiting.get("message", ""))
    return _warning(snapshot, pod.data)


def _warning(snapshot: Snapshot, item: Object) -> Trouble | None:
    events = [event for event in snapshot.warnings if event["involvedObject"].get("uid") == item["metadata"]["uid"]]
    # A pod's own condition tells whether it is still unscheduled.
    current = [event for event in events if event.get("reason") != "FailedScheduling"]
    last = max(current, key=lambda event: event.get("lastTimestamp") or "", default=None)
    return Trouble(last.get("reason", "Warning"), last.get("message", "")) if last else None


def why_dead(pod: Pod) -> Trouble | None:
    """What Kubernetes knows beyond the pod's own report."""
    if pod.phase != "Failed":
        return None
    status, ended = pod.data["status"], pod.container("terminated")
    if status.get("reason"):
        return Trouble(status["reason"], status.get("message", ""))
    if disruption := condition(pod.data, "DisruptionTarget"):
        return Trouble(disruption.get("reason", "Evicted"), disruption.get("message", ""))
    if ended.get("reason") == "OOMKilled":
        return Trouble("OOMKilled", "the pod ran out of memory")
    if pod.report:
        return None
    for container in status.get("initContainerStatuses", ()):
        if code := container["state"].get("terminated", {}).get("exitCode"):
            return Trouble("Error", f"the init container {container['name']} exited with code {code}")
    last_line = ended.get("message", "").strip().rpartition("\n")[2]
    return Trouble(ended.get("reason", "Failed"), last_line or f"exit code {ended.get('exitCode', 'unknown')}")

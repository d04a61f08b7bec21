"""A Job and its pods at one moment."""

import contextlib
import json
import time
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Literal

from launcher.contract.pods import SETTINGS_VARIABLE, PodReport, PodSettings, decode
from launcher.contract.records import from_data
from launcher.kube.kubectl import Denied, Kubectl
from launcher.kube.names import CONTAINER, INDEX, JOB_UID, Object, selector

# A pod on a dead node never confirms its end, and the Job would wait for that for ever.
_LAST_POD_WAIT = 60.0


def unix_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def condition(item: Object, kind: str, status: str = "True") -> Object | None:
    conditions = item.get("status", {}).get("conditions") or ()
    return next((found for found in conditions if (found["type"], found["status"]) == (kind, status)), None)


@dataclass(frozen=True)
class Pod:
    data: Object

    @property
    def name(self) -> str:
        return str(self.data["metadata"]["name"])

    @property
    def index(self) -> int:
        return int(self.data["metadata"]["annotations"][INDEX])

    @property
    def node(self) -> str | None:
        return str(self.data["spec"].get("nodeName", "")) or None

    @property
    def phase(self) -> str:
        return str(self.data["status"].get("phase", "Pending"))

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def workdir(self) -> str:
        """Empty where the image decides."""
        return str(self._spec.get("workingDir", ""))

    @property
    def python(self) -> str:
        return str(self._spec["command"][0]).replace("$$", "$")

    @property
    def _spec(self) -> Object:
        return next(dict(item) for item in self.data["spec"]["containers"] if item["name"] == CONTAINER)

    @property
    def deleted(self) -> bool:
        return "deletionTimestamp" in self.data["metadata"]

    @property
    def has_log(self) -> bool:
        return bool(self.container("running") or self.container("terminated"))

    def container(self, state: str) -> Object:
        """The details of the job's container if it is waiting, running or terminated, as asked."""
        statuses = self.data["status"].get("containerStatuses", ())
        return next((dict(item["state"].get(state, {})) for item in statuses if item["name"] == CONTAINER), {})

    @cached_property
    def report(self) -> PodReport | None:
        return decode(self.container("terminated").get("message", ""))


@dataclass(frozen=True)
class Snapshot:
    job: Object
    pods: tuple[Pod, ...]  # oldest first, with those that Kubernetes has replaced
    now: float
    warnings: tuple[Object, ...] = ()  # events, fetched only while pods are missing or Pending

    @property
    def uid(self) -> str:
        return str(self.job["metadata"]["uid"])

    @property
    def run(self) -> str:
        return f"uid-{self.uid[:8]}"

    @cached_property
    def settings(self) -> PodSettings:
        """The settings that the job was started with, whatever the hosts file says now."""
        containers = self.job["spec"]["template"]["spec"]["containers"]
        variables = (variable for container in containers for variable in container.get("env", ()))
        text = next(variable["value"] for variable in variables if variable["name"] == SETTINGS_VARIABLE)
        return from_data(PodSettings, json.loads(text.replace("$$", "$")))  # as the kubelet reads it

    @cached_property
    def latest(self) -> dict[int, Pod]:
        return {pod.index: pod for pod in self.pods}

    @property
    def failure(self) -> Object | None:
        return condition(self.job, "FailureTarget") or condition(self.job, "Failed")

    @property
    def end(self) -> Literal["succeeded", "failed"] | None:
        """How the Job has ended, if it has."""
        if condition(self.job, "Complete"):
            return "succeeded"
        waited = self.now - unix_time(self.failure["lastTransitionTime"]) if self.failure else 0
        return "failed" if condition(self.job, "Failed") or waited > self.settings.stop_grace + _LAST_POD_WAIT else None

    @property
    def stopping(self) -> bool:
        return "deletionTimestamp" in self.job["metadata"]


def take_snapshot(kubectl: Kubectl, name: str) -> Snapshot | None:
    items = kubectl.get("jobs.batch,pods", f"--selector={selector(name)}")
    job = next((item for item in items if item["kind"] == "Job"), None)
    if not job:
        return None
    pods = [i for i in items if i["kind"] == "Pod" and i["metadata"]["labels"].get(JOB_UID) == job["metadata"]["uid"]]
    pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
    snapshot = Snapshot(job, tuple(map(Pod, pods)), time.time())
    if not snapshot.end and sum(pod.phase != "Pending" for pod in snapshot.latest.values()) < snapshot.settings.nodes:
        with contextlib.suppress(Denied):
            return replace(snapshot, warnings=tuple(kubectl.get("events", "--field-selector=type=Warning")))
    return snapshot

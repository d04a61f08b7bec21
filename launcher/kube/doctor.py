"""What `ddpctl doctor` asks of a cluster. It stores nothing there."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.errors import Finding, Refused
from launcher.contract.status import Checkup, Measurement
from launcher.kube import capacity, objects
from launcher.kube.kubectl import Denied, Kubectl
from launcher.kube.names import Object

OLDEST_VERSION = (1, 29)  # the first with backoffLimitPerIndex turned on

Result = Iterator[Finding | Measurement]


def examine(kubectl: Kubectl, config: Config, cluster: Kubernetes, job: Object) -> Checkup:
    try:
        results = list(_version(kubectl))
        exam = _Exam(kubectl, config, cluster, job)
    except Refused as error:
        return Checkup(error.findings, (Measurement("cluster", False, "cannot be reached"),))
    with ThreadPoolExecutor() as pool:
        results += chain.from_iterable(pool.map(_outcome, (exam.namespace, exam.rights, exam.gpus)))
        if all(row.ok for row in results if isinstance(row, Measurement) and row.name in ("namespace", "rights")):
            results += chain.from_iterable(pool.map(_outcome, (exam.manifests, exam.references)))
    findings = tuple(result for result in results if isinstance(result, Finding))
    return Checkup(findings, tuple(result for result in results if isinstance(result, Measurement)))


def _outcome(check: Callable[[], Result]) -> list[Finding | Measurement]:
    try:
        return list(check())
    except Refused as error:
        return [*error.findings, Measurement(check.__name__, False, error.findings[0].message)]


def _version(kubectl: Kubectl) -> Result:
    version = json.loads(kubectl.run("get", "--raw=/version", "--request-timeout=10s"))["gitVersion"]
    recent = tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_VERSION
    yield Measurement("cluster", recent, f"Kubernetes {version}", version)
    if not recent:
        yield Finding(f"Kubernetes {version} is too old", f"ddpctl needs {'.'.join(map(str, OLDEST_VERSION))} or later")


class _Exam:
    def __init__(self, kubectl: Kubectl, config: Config, cluster: Kubernetes, job: Object) -> None:
        self._kubectl, self._config, self._cluster = kubectl, config, cluster
        self._namespace = kubectl.namespace()
        self._job = job | {"metadata": job["metadata"] | {"namespace": self._namespace}}

    def namespace(self) -> Result:
        visible = self._exists("namespace", self._namespace) is not None
        yield Measurement(
            "namespace", True, self._namespace + ("" if visible else " (you may not look it up)"), self._namespace
        )

    def rights(self) -> Result:
        own = ("create", "list", "delete")
        needed = {"jobs": (*own, "get", "watch"), "services": own, "configmaps": own, "pods": ("get", "list")}
        needed |= {"pods/log": ("get",)} | ({"secrets": own} if self._config.job.secrets else {})
        if self._config.serve:
            needed |= {"pods/exec": ("create",)}
        elif self._config.api:
            needed |= {"pods/proxy": ("get", "create")}
        asked = [(verb, resource) for resource, verbs in needed.items() for verb in verbs]
        answers = self._kubectl.create([self._review(*right) for right in asked], "--validate=false")
        missing = [right for right, answer in zip(asked, answers, strict=True) if not answer["status"]["allowed"]]
        yield Measurement(
            "rights", not missing, f"{len(asked) - len(missing)} of {len(asked)}", list(map(" ".join, missing))
        )
        if missing:
            lacking: dict[str, list[str]] = {}
            for verb, resource in missing:
                lacking.setdefault(resource, []).append(verb)
            said = "; ".join(f"{', '.join(verbs)} {resource}" for resource, verbs in lacking.items())
            remedy = f"kubectl -n {self._namespace} create rolebinding ddpctl-USER --clusterrole=edit --user=USER"
            yield Finding(f"in {self._namespace} you may not: {said}", f"ask an administrator for: {remedy}")

    def manifests(self) -> Result:
        objects.validate(self._kubectl, self._job)
        # Quotas, pod security and service accounts judge pods only, so a Job that passes may still get none.
        template = self._job["spec"]["template"]
        metadata = template["metadata"] | {"generateName": f"{self._job['metadata']['name']}-"}
        try:
            self._kubectl.create(
                [{**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}], "--dry-run=server"
            )
        except Denied as error:
            if 'cannot create resource "pods"' not in str(error):
                raise
        yield Measurement("manifests", True, "the server accepts them")

    def references(self) -> Result:
        spec = self._job["spec"]["template"]["spec"]
        claims = [volume["persistentVolumeClaim"] for volume in spec["volumes"] if "persistentVolumeClaim" in volume]
        named = [("persistentvolumeclaim", claim["claimName"]) for claim in claims]
        named += [("secret", secret["name"]) for secret in spec.get("imagePullSecrets", ())]
        for kind, name in named:
            try:
                if self._exists(kind, name):
                    yield Measurement(f"{kind} {name}", True, "exists")
            except Denied:
                yield Measurement(f"{kind} {name}", False, "is missing")
                yield Finding(f"there is no {kind} {name} in {self._namespace}", "create it, or correct [kubernetes]")

    def gpus(self) -> Result:
        cluster = self._cluster
        try:
            active = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
            pods = self._kubectl.get("pods", "--all-namespaces", active) if cluster.gpus else []
            nodes = capacity.survey(self._kubectl.get("nodes"), pods, self._job, cluster.gpu_resource)
        except Denied:
            if cluster.gpus:
                remedy = "counting takes the right to list nodes and all pods; the job itself does not"
                yield Finding("free GPUs could not be counted", remedy, severity="warning")
            return
        usable = [node for node in nodes if not node.barred]
        barred = Counter(node.barred for node in nodes if node.barred)
        others = "".join(f"; {wording.counted(count, 'node')} {why}" for why, count in barred.items())
        yield Measurement("nodes", bool(usable), f"{len(usable)} usable{others}", len(usable))
        if not usable:
            yield Finding(f"no node can take the job's pods{others}", "check `node_selector` and `tolerations`")
        if not usable or not cluster.gpus:
            return
        now, ever = (sum(getattr(node, count) // cluster.gpus for node in usable) for count in ("free", "gpus"))
        detail = f"{sum(node.free for node in usable)} of {sum(node.gpus for node in usable)} free"
        yield Measurement("gpus", now >= cluster.nodes, detail, {node.name: node.free for node in usable})
        need = f"the job needs {wording.counted(cluster.nodes, 'pod')} with {wording.counted(cluster.gpus, 'GPU')} each"
        if ever < cluster.nodes:
            remedy = (
                f"lower `nodes` or `gpus`, unless the cluster adds nodes; check that they offer {cluster.gpu_resource}"
            )
            yield Finding(f"{need}, and the nodes could hold {ever}{others}", remedy)
        elif now < cluster.nodes:
            yield Finding(
                f"{need}, and there is room for {now} now ({detail})", "wait for other jobs, or lower `nodes`"
            )

    def _exists(self, kind: str, name: str) -> bool | None:
        """True if the object exists, and None if we may not look it up. Raises `Denied` if it is missing."""
        try:
            return bool(self._kubectl.run("get", kind, "--output=name", "--", name))
        except Denied as error:
            if error.reason == "Forbidden":
                return None
            raise

    def _review(self, verb: str, resource: str) -> Object:
        kind, _, part = resource.partition("/")
        group = "batch" if kind == "jobs" else ""
        attributes = {"namespace": self._namespace, "verb": verb, "group": group, "resource": kind, "subresource": part}
        spec = {"resourceAttributes": attributes}
        return {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": spec}

"""Why a Job failed, from what its pods left behind. Pure."""

import re

from launcher.contract import wording
from launcher.contract.errors import Refused
from launcher.contract.pods import Outcome
from launcher.contract.sources import rank_of
from launcher.contract.status import Cause, StackGroup
from launcher.diagnose import texts
from launcher.diagnose.cause import Ending, LeftOut, group_cause, hang_cause
from launcher.diagnose.cause import find_cause as first_to_fail
from launcher.diagnose.stacks import group_stacks
from launcher.kube.snapshot import Pod, Snapshot
from launcher.kube.troubles import REPLACE, Trouble, why_dead

_MORE_TIME = "if pods only need longer, raise `start_timeout` in [kubernetes]"
_REMEDIES = {
    "dns": f"check the cluster's DNS, and that pod 0 could be scheduled; {_MORE_TIME}",
    "port": "allow traffic between the job's pods on all ports; look for a NetworkPolicy",
    "absent": f"look for missing GPUs with `ddpctl doctor`, and for a NetworkPolicy between the pods; {_MORE_TIME}",
    "files": "give the pods more room, or put the shared paths on a volume",
    "setup": "correct `image` in [kubernetes], or `python`, `network` or `workdir` in [defaults]",
}


def find_cause(snapshot: Snapshot, left_out: LeftOut = lambda path: None) -> Cause:
    settings = snapshot.settings
    reports = {index: pod.report for index, pod in sorted(snapshot.latest.items()) if pod.report}
    outcomes = {report.outcome.kind: report.outcome for report in reversed(reports.values())}
    # A pod that died in an earlier attempt is its index's latest again once Kubernetes has deleted its replacement.
    suspects = outcomes["lost"].pods if "lost" in outcomes else range(settings.nodes)
    dead = [pod for index, pod in snapshot.latest.items() if index in suspects and not pod.deleted]
    for pod in sorted(dead, key=lambda pod: pod.container("terminated").get("finishedAt") or "", reverse=True):
        if trouble := why_dead(pod):
            return _died(snapshot, pod, trouble)
    for kind in ("setup", "files", "dns", "port", "absent"):
        if kind in outcomes:
            return _could_not_start(snapshot, outcomes[kind])
    if "failed" in outcomes and outcomes["failed"].trouble:
        return group_cause(outcomes["failed"].trouble)
    if "hang" in outcomes:
        return hang_cause(hung_stacks(snapshot), outcomes["hang"].detail)
    endings = [
        Ending(settings.host(index), exited, snapshot.latest[index].workdir)
        for index, report in reports.items()
        for exited in report.exits
    ]
    if "failed" in outcomes and (cause := first_to_fail(endings, left_out)):
        return _in_pod_terms(cause)
    said = snapshot.failure.get("message", "") if snapshot.failure else ""
    # A pod that was deleted is known only to its peers, or from the Job's account of it.
    named = re.search(rf"/{settings.name}-(\d+)-", said)
    lost = outcomes["lost"].pods[0] if "lost" in outcomes else int(named[1]) if named else None
    if lost is None:
        return Cause(None, None, said or "its pods are gone", None, "lost", "Kubernetes ended the job")
    summary = "its pod was deleted or evicted, or its node or network went down"
    return Cause(settings.host(lost), None, summary, REPLACE, "lost", f"{settings.host(lost)} was lost")


def hung_stacks(snapshot: Snapshot) -> list[StackGroup]:
    """Where the ranks stood when a hang ended the job. Empty for any other end."""
    pods = {snapshot.settings.host(index): pod for index, pod in snapshot.latest.items()}
    dumps = {
        (host, int(exited.source)): exited.stack
        for host, pod in pods.items()
        if pod.report and pod.report.outcome.kind == "hang"
        for exited in pod.report.exits
        if exited.stack
    }
    return group_stacks(dumps, {host: pod.workdir for host, pod in pods.items()})


def _died(snapshot: Snapshot, pod: Pod, trouble: Trouble) -> Cause:
    host, code = snapshot.settings.host(pod.index), pod.container("terminated").get("exitCode") or 1
    rank = pod.index if snapshot.settings.procs == 1 else None
    # Under cgroup v1 the kernel kills one process and not the whole pod, so the supervisor can say which it was.
    if pod.report and pod.report.exits and trouble.reason == "OOMKilled":
        source, code = pod.report.exits[0].source, pod.report.exits[0].code
        rank = rank_of(source)
    return Cause(host, rank, str(trouble), trouble.remedy or REPLACE, "lost", f"{host} died", exit_code=code or 1)


def _could_not_start(snapshot: Snapshot, outcome: Outcome) -> Cause:
    hosts = [snapshot.settings.host(index) for index in outcome.pods]
    summary = outcome.detail or f"pod 0 waited {wording.duration(snapshot.settings.start_timeout)} in vain"
    what = {"setup": "cannot run the job", "files": "cannot get the shared files", "absent": "did not arrive"}.get(
        outcome.kind, "could not reach pod 0"
    )
    headline = f"{wording.some(hosts)} {what}"
    return Cause(hosts[0], None, summary, _REMEDIES[outcome.kind], "launch", headline, exit_code=Refused.exit_code)


def _in_pod_terms(cause: Cause) -> Cause:
    """Replace the remedies that hold only for SSH hosts."""
    if (module := texts.missing_module(cause.summary)) and cause.remedy == texts.how_to_install(module):
        return cause._replace(remedy="install it in the image")
    if cause.remedy == texts.SMALL_SHM:
        return cause._replace(remedy="/dev/shm is too small: raise `shm` in [kubernetes]")
    return cause

"""A job's pods as hosts. `kubectl exec` starts the ordinary agent in each, so the verbs need nothing of their own."""

import time
from collections.abc import Sequence
from dataclasses import replace

from launcher.config.model import Config, Host
from launcher.contract.errors import Finding, Unreachable
from launcher.contract.events import Listener
from launcher.contract.history import View
from launcher.kube.kubectl import Kubectl
from launcher.kube.snapshot import Pod, Snapshot, take_snapshot
from launcher.ops.context import Context, known_secrets
from launcher.ops.runs.status import look
from launcher.remote.channel import Channel
from launcher.remote.fleet import Fleet

SNAPSHOT_LIFE = 5.0  # seconds; after that, a new connection first asks which pod now has the index


class Pods:
    """Keeps its connections for as long as the job has the same pods."""

    def __init__(self, kubectl: Kubectl, config: Config, listener: Listener) -> None:
        self._kubectl, self._config, self._listener = kubectl, config, listener
        self._snapshot: Snapshot | None = None
        self._context: Context | None = None

    def context(self, snapshot: Snapshot) -> Context:
        hosts = tuple(self._host(snapshot, index) for index in range(snapshot.settings.nodes))
        self._snapshot = snapshot
        if self._context is None or self._context.config.hosts != hosts:
            self.close()
            job = replace(self._config.job, secrets=snapshot.settings.secrets)
            self._context = Context(
                replace(self._config, hosts=hosts, job=job),
                Fleet(hosts, secrets=known_secrets(job), spawner=self),
                self._listener,
            )
        return self._context

    def context_with_workdirs(self, snapshot: Snapshot) -> Context:
        """For a verb that works with the job's files. Only a pod knows which folder its image starts in."""
        context = self.context(snapshot)
        if all(host.workdir for host in context.config.hosts):
            return context
        workdir = next((view.workdir for view in look(context).values() if isinstance(view, View)), "/")
        hosts = tuple(replace(host, workdir=host.workdir or workdir) for host in context.config.hosts)
        return replace(context, config=replace(context.config, hosts=hosts))

    def close(self) -> None:
        if self._context:
            self._context.fleet.close()
            self._context = None

    def start_python(self, host: Host, arguments: Sequence[str]) -> Channel:
        pod = self._pod(host)
        if not (pod and pod.container("running")):
            state = f"is {pod.phase}" if pod else "does not exist"
            raise Unreachable(Finding(f"its pod {state}", "`ddpctl status` says why", (host.name,)))
        return self._kubectl.exec(pod.name, [pod.python, *arguments])

    def explain(self, host: Host, said: str) -> Finding:
        remedy = f"check that `kubectl exec {host.ssh} -- {host.python} -V` works"
        if "pods/exec" in said:
            remedy = "ask the cluster's administrator for the right to create pods/exec, which the `edit` role has"
        return Finding(f"kubectl exec failed{said and f': {said}'}", remedy, (host.name,))

    def _host(self, snapshot: Snapshot, index: int) -> Host:
        name, pod, procs = snapshot.settings.host(index), snapshot.latest.get(index), snapshot.settings.procs
        if pod is None:
            return Host(name, name, procs=procs)
        return Host(
            name, pod.name, self._config.job.program, workdir=pod.workdir or None, python=pod.python, procs=procs
        )

    def _pod(self, host: Host) -> Pod | None:
        snapshot = self._snapshot
        if snapshot and time.time() > snapshot.now + SNAPSHOT_LIFE:
            snapshot = take_snapshot(self._kubectl, snapshot.settings.name)
        pods = snapshot.latest.items() if snapshot else ()
        return next((pod for index, pod in pods if snapshot and snapshot.settings.host(index) == host.name), None)

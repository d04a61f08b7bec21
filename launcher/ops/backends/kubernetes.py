"""The verbs, on Kubernetes."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused
from launcher.contract.events import Event, Lines, Listener, Note, ignore
from launcher.contract.plan import Source
from launcher.contract.status import Checkup, RunStatus, Stopped
from launcher.kube import archives, manifests, objects
from launcher.kube.doctor import examine
from launcher.kube.follow import follow as follow_job
from launcher.kube.kubectl import Kubectl
from launcher.kube.logs import Line, Streams, chosen, gathered, in_order, read
from launcher.kube.names import Object, object_name, smoke_name
from launcher.kube.server import with_server
from launcher.kube.smoke import smoke_test
from launcher.kube.snapshot import Pod, Snapshot, take_snapshot
from launcher.kube.status import describe, is_hung
from launcher.kube.watch import CannotStart, Watch
from launcher.ops.backends.pod_api import PodApi
from launcher.ops.backends.pods import Pods
from launcher.ops.context import Context, secrets_of
from launcher.ops.launch.record import source_of
from launcher.ops.runs.status import judge, look
from launcher.plan.queue import Wish
from launcher.project.revision import Revision, read_in_background
from launcher.serve.options import LINK_KEY

_OWN_QUEUE = "set `gpus` in [kubernetes]; its scheduler keeps pods pending until those are free, and Kueue adds a queue"
_SSH_ONLY = {
    "jobs": "use `kubectl get jobs`",
    "top": "use `kubectl top nodes`, and `kubectl describe nodes` for who holds the GPUs",
    "sweep": "start each trial under a --name of its own; the scheduler keeps pods pending until GPUs are free",
    "status --record": "the image holds the packages, and `ddpctl status` shows the command and the commit",
    "runs": "Kubernetes keeps only the latest run: see `ddpctl status`",
    "join": "set max_restarts in [job], and Kubernetes replaces a lost pod",
}


class KubeBackend:
    def __init__(self, config: Config, listener: Listener = ignore) -> None:
        assert config.kubernetes
        self._config, self._cluster, self._listener = config, config.kubernetes, listener
        self._kubectl = Kubectl(config.kubernetes)
        self._name = object_name(config.job.name)
        self._pods = Pods(self._kubectl, config, listener)
        self._api = PodApi(config, config.api, self._kubectl, self._pods) if config.api else None

    def context(self, verb: str) -> Context:
        if verb in _SSH_ONLY:
            raise ConfigError(Finding(f"`{verb}` works on SSH hosts, not with [kubernetes]", _SSH_ONLY[verb]))
        snapshot = self._snapshot()
        if not (snapshot and any(pod.container("running") for pod in snapshot.latest.values())):
            remedy = f"`{verb}` needs running pods: see `ddpctl status`" if snapshot else "start it with `ddpctl start`"
            raise DdpctlError(Finding(f"{self._config.job.name} is not running", remedy))
        if verb == "stacks" and not snapshot.settings.library:
            message = f"{self._config.job.name} was started by an earlier ddpctl, whose pods cannot give stacks"
            raise DdpctlError(Finding(message, "`ddpctl start --replace` starts it again with this one"))
        return (
            self._pods.context_with_workdirs(snapshot)
            if verb in ("exec", "push", "pull")
            else self._pods.context(snapshot)
        )

    def plan(self) -> dict[str, Any]:
        settings = manifests.pod_settings(self._config, self._cluster, self._name, shipped=False)
        rendered = self._render(ship=True)
        if secrets := self._to_launch().job.secrets:
            remedy = f"before `kubectl apply`: {objects.secret_command(self._kubectl, self._name, secrets)}"
            self._listener(Finding("the manifests leave out the Secret", remedy, severity="warning"))
        hosts = {index: settings.host(index) for index in range(settings.nodes)}
        return {
            "job": self._config.job.name,
            "world_size": settings.nodes * settings.procs,
            "secrets": list(secrets),
            "master": {"address": settings.master, "port": settings.master_port},
            "hosts": [{"name": host} for host in hosts.values()],
            "ranks": [{"rank": rank, "host": host} for index, host in hosts.items() for rank in settings.ranks(index)],
            "manifests": manifests.as_text(rendered),
        }

    def launch(
        self, *, replace: bool = False, force: bool = False, sync: bool = True, wish: Wish | None = None
    ) -> "KubeRun":
        """Create the job's objects. `force` has no effect, because each pod has its own ports."""
        if wish:
            raise ConfigError(Finding("--gpus and --wait work on SSH hosts, not with [kubernetes]", _OWN_QUEUE))
        service, *rest = self._render(ship=sync, source=self._source(ship=sync))
        values = secrets_of(self._to_launch().job)
        if self._config.serve:
            values.setdefault(LINK_KEY, os.urandom(32).hex())
        secrets = [manifests.secret(self._cluster, self._name, values)] if values else []
        earlier = self._snapshot()
        if earlier and not earlier.end and not replace:
            remedy = "stop it with `ddpctl stop`, or pass --replace"
            raise Refused(Finding(f"{self._config.job.name} is already running", remedy))
        objects.validate(self._kubectl, rest[-1])
        if earlier or replace:
            objects.remove(self._kubectl, [self._name], earlier.settings.stop_grace if earlier else 0)
        else:
            objects.clear_abandoned(self._kubectl, self._name)
        objects.create(self._kubectl, [service, *secrets, *rest])
        pods, ranks = wording.counted(self._cluster.nodes, "pod"), wording.counted(self._cluster.ranks_per_node, "rank")
        self._listener(Note(f"created the Job {self._name}: {pods} of {ranks}"))
        return KubeRun(self, Watch(self._kubectl, self._listener))

    def watch(self, watch: Watch, until_up: bool) -> RunStatus:
        is_up = self._awaiting_api(watch, self._api) if self._api else watch.settled
        try:
            first = self._snapshot()
            last = first and watch.run(first, lambda snapshot: until_up and is_up(snapshot))
        except CannotStart:
            objects.remove(self._kubectl, [self._name], self._config.job.stop_grace)
            raise
        return self._describe(last) if last else RunStatus(self._config.job.name, "stopped")

    def wait(self) -> RunStatus:
        if not self._snapshot():
            raise DdpctlError(Finding(f"{self._config.job.name} has no run", "start it with `ddpctl start`"))

        def without_lines(event: Event) -> None:
            if not isinstance(event, Lines):
                self._listener(event)

        return self.watch(Watch(self._kubectl, without_lines), until_up=False)

    def status(self, run: str | None = None) -> RunStatus:
        snapshot = self._snapshot(run)
        return self._describe(snapshot) if snapshot else RunStatus(self._config.job.name, "none")

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | None = None,
    ) -> Iterator[Lines]:
        snapshot = self._snapshot(run)
        if not snapshot:
            remedy = "start it with `ddpctl start`; on Kubernetes, `stop` removes the logs with the pods"
            raise DdpctlError(Finding(f"{self._config.job.name} has no run", remedy))
        indexes = chosen(snapshot.settings, rank, host)

        def wanted(pod: Pod) -> bool:
            return pod.index in indexes

        def shown(lines: list[Line]) -> Iterator[Lines]:
            return gathered(line for line in lines if rank is None or line.source == str(rank))

        found = self._readable(read(self._kubectl, snapshot.settings, list(filter(wanted, snapshot.pods))))
        yield from shown(in_order(found.values(), tail))
        if follow and not snapshot.end:
            streams = Streams(self._kubectl)
            for pod, lines in found.items():
                streams.skip(pod, lines)
            with contextlib.closing(follow_job(self._kubectl, snapshot, streams, wanted)) as updates:
                for update in updates:
                    if isinstance(update, Finding):
                        self._listener(update)
                    elif isinstance(update, list):
                        yield from shown(update)

    def stop(self, watch: Watch | None = None) -> Stopped:
        snapshot = self._snapshot()
        grace = snapshot.settings.stop_grace if snapshot else self._config.job.stop_grace
        with ThreadPoolExecutor(1) as pool:
            removal = pool.submit(objects.remove, self._kubectl, [self._name, smoke_name(self._name)], grace)
            if watch and snapshot:
                # What the ranks say as they end, such as where they saved a checkpoint, goes with the pods.
                with contextlib.suppress(CannotStart):
                    watch.run(snapshot, lambda _: removal.done() and removal.exception() is not None)
            removal.result()
        if snapshot and snapshot.end:
            self._listener(
                Note(f"removed the Job {self._name}, which had {snapshot.end}, with its pods and their logs")
            )
        return Stopped(self._config.job.name, was_running=bool(snapshot and not snapshot.end))

    def test(self) -> Checkup:
        if self._api:
            return self._api.test(self._snapshot())
        return smoke_test(self._kubectl, self._config, self._cluster, self._listener)

    def doctor(self) -> Checkup:
        problems: list[Finding] = []
        job = self._config.job
        for check in (lambda: secrets_of(job), lambda: self._to_launch().job.program.given and self._render(ship=True)):
            try:
                check()
            except DdpctlError as error:
                problems += error.findings
        manifest = manifests.render(self._config, self._cluster, self._name, [])[-1]
        checkup = examine(self._kubectl, self._config, self._cluster, manifest)
        return checkup._replace(findings=(*problems, *checkup.findings))

    def connect(self) -> None:
        """Each kubectl makes its own connection."""

    def close(self) -> None:
        self._pods.close()

    def _to_launch(self) -> Config:
        return with_server(self._config, self._config.serve) if self._config.serve else self._config

    def _source(self, *, ship: bool) -> Source:
        """The project's commit says nothing about code that is in the image."""
        config = self._config
        revision = read_in_background(config.project)() if ship and self._cluster.code == "ship" else Revision()
        return source_of(config, config.job.program, revision, secrets_of(config.job))

    def _render(self, *, ship: bool, source: Source | None = None) -> list[Object]:
        config = self._to_launch()
        if not config.job.program.given:
            raise ConfigError(Finding("there is nothing to run", "name a script, or set `script` in [job]"))
        has_project = ship and self._cluster.code == "ship" and not config.serve
        return manifests.render(
            config, self._cluster, self._name, archives.project_parts(config) if has_project else [], source
        )

    def _snapshot(self, run: str | None = None) -> Snapshot | None:
        snapshot = take_snapshot(self._kubectl, self._name)
        if run and not (snapshot and snapshot.run == run):
            raise ConfigError(Finding(f"there is no run {run}", "Kubernetes keeps only the latest run of a job"))
        return snapshot

    def _describe(self, snapshot: Snapshot) -> RunStatus:
        latest = list(snapshot.latest.values())
        found = read(self._kubectl, snapshot.settings, latest, f"--tail={20 * snapshot.settings.procs}")
        tails = {pod.index: lines for pod in latest if isinstance(lines := found.get(pod.name), list)}
        status = describe(self._config.job.name, snapshot, tails, self._left_out)
        if status.live and is_hung(tails):
            status = self._with_hang(status, snapshot)
        return status._replace(api_healthy=self._api.healthy(snapshot)) if self._api else status

    def _left_out(self, path: str) -> str | None:
        from launcher.project.absent import remedy_for

        return remedy_for(self._config, path) if self._cluster.code == "ship" else None

    def _readable(self, found: Mapping[str, list[Line] | Finding]) -> dict[str, list[Line]]:
        for problem in found.values():
            if isinstance(problem, Finding):
                self._listener(problem)
        return {pod: lines for pod, lines in found.items() if not isinstance(lines, Finding)}

    def _with_hang(self, status: RunStatus, snapshot: Snapshot) -> RunStatus:
        """Add the stacks that the supervisors took, which only their run directories hold."""
        context = self._pods.context(snapshot)
        try:
            return status._replace(hang=judge(context, look(context)).hang)
        except Refused as error:
            note = f"no rank has written anything for longer than hang_after; no stacks: {error.findings[0].message}"
            return status._replace(notes=(*status.notes, note))

    def _awaiting_api(self, watch: Watch, api: PodApi) -> Callable[[Snapshot], bool]:
        said = False

        def is_up(snapshot: Snapshot) -> bool:
            nonlocal said
            healthy = api.healthy(snapshot)
            if not healthy and not said and watch.settled(snapshot):
                said = True
                self._listener(Note(api.awaited))
            return healthy

        return is_up


class KubeRun:
    def __init__(self, backend: KubeBackend, watch: Watch) -> None:
        self._backend, self._watch = backend, watch

    def watch(self, *, until_up: bool = False) -> RunStatus:
        return self._backend.watch(self._watch, until_up)

    def stop(self) -> None:
        self._backend.stop(self._watch)

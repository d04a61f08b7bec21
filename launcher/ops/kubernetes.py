"""The verbs, on Kubernetes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launcher.config.model import Api, Config
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused
from launcher.contract.events import Lines, Listener, Note, ignore
from launcher.contract.status import Checkup, RunStatus, Stopped
from launcher.kube import archives, manifests, objects
from launcher.kube.doctor import examine
from launcher.kube.follow import follow as follow_job
from launcher.kube.kubectl import Kubectl
from launcher.kube.logs import Line, Streams, chosen, gathered, in_order, read
from launcher.kube.names import Object, object_name, smoke_name
from launcher.kube.smoke import smoke_test
from launcher.kube.snapshot import Pod, Snapshot, take_snapshot
from launcher.kube.status import describe
from launcher.kube.watch import CannotStart, Watch
from launcher.ops.secrets import secrets_of


class KubeBackend:
    def __init__(self, config: Config, listener: Listener = ignore) -> None:
        assert config.kubernetes
        self._config, self._cluster, self._listener = config, config.kubernetes, listener
        self._kubectl = Kubectl(config.kubernetes)
        self._name = object_name(config.job.name)
        self._interrupted: Watch | None = None

    def plan(self) -> dict[str, Any]:
        settings = manifests.pod_settings(self._config, self._cluster, self._name, shipped=False)
        rendered = self._render(ship=True)
        if secrets := self._config.job.secrets:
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

    def launch(self, *, replace: bool = False, force: bool = False, sync: bool = True) -> None:
        """`force` has nothing to do: each pod has its own ports."""
        service, *rest = self._render(ship=sync)
        values = secrets_of(self._config.job)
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

    def watch(self, *, until_up: bool = False) -> RunStatus:
        watch = self._interrupted = Watch(self._kubectl, self._listener)
        is_up = self._awaiting_api(watch, self._config.api) if self._config.api else watch.settled
        try:
            first = self._snapshot()
            last = first and watch.run(first, lambda snapshot: until_up and is_up(snapshot))
        except CannotStart:
            objects.remove(self._kubectl, [self._name], self._config.job.stop_grace)
            raise
        self._interrupted = None
        return self._describe(last) if last else RunStatus(self._config.job.name, "stopped")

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
            with contextlib.closing(follow_job(self._kubectl, snapshot, streams, wanted)) as sightings:
                for sighting in sightings:
                    if isinstance(sighting, Finding):
                        self._listener(sighting)
                    elif isinstance(sighting, list):
                        yield from shown(sighting)

    def stop(self) -> Stopped:
        snapshot = self._snapshot()
        grace = snapshot.settings.stop_grace if snapshot else self._config.job.stop_grace
        watch, self._interrupted = self._interrupted, None
        with ThreadPoolExecutor(1) as pool:
            removal = pool.submit(objects.remove, self._kubectl, [self._name, smoke_name(self._name)], grace)
            if watch and snapshot:
                # What the ranks say as they end, such as where they saved a checkpoint, goes with the pods.
                with contextlib.suppress(CannotStart):
                    watch.run(snapshot, lambda _: removal.done() and removal.exception() is not None)
            removal.result()
        return Stopped(self._config.job.name, was_running=bool(snapshot and not snapshot.end))

    def test(self) -> Checkup:
        if self._config.api:
            return self._test_api(self._config.api)
        return smoke_test(self._kubectl, self._config, self._cluster, self._listener)

    def doctor(self) -> Checkup:
        problems: list[Finding] = []
        job = self._config.job
        for check in (lambda: secrets_of(job), lambda: job.program.given and self._render(ship=True)):
            try:
                check()
            except DdpctlError as error:
                problems += error.findings
        manifest = manifests.render(self._config, self._cluster, self._name, archives.runtime(), [])[-1]
        checkup = examine(self._kubectl, self._config, self._cluster, manifest)
        return checkup._replace(findings=(*problems, *checkup.findings))

    def close(self) -> None:
        """Each kubectl has ended with its verb."""

    def _render(self, *, ship: bool) -> list[Object]:
        if not self._config.job.program.given:
            raise ConfigError(Finding("there is nothing to run", "name a script, or set `script` in [job]"))
        parts = archives.project_parts(self._config) if ship and self._cluster.code == "ship" else []
        return manifests.render(self._config, self._cluster, self._name, archives.runtime(), parts)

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
        return status._replace(api_healthy=self._healthy(snapshot)) if self._config.api else status

    def _left_out(self, path: str) -> bool:
        from launcher.ops.code import left_out

        return self._cluster.code == "ship" and left_out(self._config, path)

    def _readable(self, found: Mapping[str, list[Line] | Finding]) -> dict[str, list[Line]]:
        for problem in found.values():
            if isinstance(problem, Finding):
                self._listener(problem)
        return {pod: lines for pod, lines in found.items() if not isinstance(lines, Finding)}

    def _api_path(self, snapshot: Snapshot | None) -> str | None:
        """Where the API server forwards to the job's own server."""
        pod = snapshot.latest.get(0) if snapshot else None
        if not (pod and pod.phase == "Running" and self._config.api):
            return None
        return f"/api/v1/namespaces/{pod.data['metadata']['namespace']}/pods/{pod.name}:{self._config.api.port}/proxy"

    def _awaiting_api(self, watch: Watch, api: Api) -> Callable[[Snapshot], bool]:
        said = False

        def is_up(snapshot: Snapshot) -> bool:
            nonlocal said
            healthy = self._healthy(snapshot)
            if not healthy and not said and watch.settled(snapshot):
                said = True
                advice = "the server must listen on all addresses, not only on loopback"
                self._listener(Note(f"waiting for {api.health} on port {api.port} of pod 0; {advice}"))
            return healthy

        return is_up

    def _healthy(self, snapshot: Snapshot) -> bool:
        if not (self._config.api and (path := self._api_path(snapshot))):
            return False
        try:
            self._kubectl.run("get", f"--raw={path}{self._config.api.health}", patience=15)
        except Refused as error:
            if "pods/proxy" in str(error):  # we may not ask, so waiting would never end
                raise
            return False
        return True

    def _test_api(self, api: Api) -> Checkup:
        from launcher.ops.apicheck import check_api, not_running

        if not (path := self._api_path(self._snapshot())):
            return Checkup((not_running(self._config.job.name),))
        with self._kubectl.proxy(path) as url:
            return check_api(url, health=api.health)

"""The API of a job on Kubernetes.

The built-in server listens on its pod's loopback, so it is reached through pod 0's agent. A user's own server is
reached through the API server's proxy, which needs no right to exec.
"""

from dataclasses import replace

from launcher.config.model import Api, Config
from launcher.contract.errors import Refused
from launcher.contract.history import View
from launcher.contract.status import Checkup
from launcher.kube.kubectl import Kubectl
from launcher.kube.snapshot import Snapshot
from launcher.ops.backends.pods import Pods
from launcher.ops.runs.status import look


class PodApi:
    def __init__(self, config: Config, api: Api, kubectl: Kubectl, pods: Pods) -> None:
        self._config, self._api, self._kubectl, self._pods = config, api, kubectl, pods

    @property
    def awaited(self) -> str:
        """What `start` says when the ranks run and the API does not answer yet."""
        advice = (
            "the model is loading"
            if self._config.serve
            else "the server must listen on all addresses, not only on loopback"
        )
        return f"waiting for {self._api.health} on port {self._api.port} of pod 0; {advice}"

    def healthy(self, snapshot: Snapshot) -> bool:
        if not (path := self._proxy_path(snapshot)):
            return False
        try:
            if self._config.serve:
                return self._supervisor_finds_it_healthy(snapshot)
            self._kubectl.run("get", f"--raw={path}{self._api.health}", timeout=15)
        except Refused as error:
            if "pods/proxy" in str(error) or "pods/exec" in str(error):  # we may not ask, so waiting would never end
                raise
            return False
        return True

    def test(self, snapshot: Snapshot | None) -> Checkup:
        from launcher.ops.api.access import check_running_api
        from launcher.ops.api.check import check_api, not_running

        if not (snapshot and (path := self._proxy_path(snapshot))):
            return Checkup((not_running(self._config.job.name),))
        if self._config.serve:
            return check_running_api(self._pods.context(snapshot))
        with self._kubectl.proxy(path) as url:
            return check_api(url, health=self._api.health)

    def _supervisor_finds_it_healthy(self, snapshot: Snapshot) -> bool:
        context = self._pods.context(snapshot)
        (view,) = look(replace(context, config=replace(context.config, hosts=context.config.hosts[:1]))).values()
        return isinstance(view, View) and view.alive and view.history.condition.api_healthy

    def _proxy_path(self, snapshot: Snapshot) -> str | None:
        """Where the API server forwards to pod 0. None unless that runs."""
        pod = snapshot.latest.get(0)
        if not (pod and pod.phase == "Running"):
            return None
        return f"/api/v1/namespaces/{pod.data['metadata']['namespace']}/pods/{pod.name}:{self._api.port}/proxy"

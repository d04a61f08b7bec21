"""A real Kubernetes control plane on a lab's controller, with the lab's hosts as its nodes.

etcd, the API server, the controller manager and the scheduler are the real programs. The kubelet is `kubelet.py`.
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

from tests.support import lab
from tests.support.needs import TOOLS, need_program
from tests.support.waiting import wait_until

SERVER = "https://127.0.0.1:6443"  # in the controller's own network namespace
GROUPS = {"admin": "system:masters", "guest": "guests", "editor": "editors"}
CONTROLLERS = "job,garbagecollector,endpointslice,serviceaccount,resourcequota,clusterrole-aggregation"


class Kube:
    """The current context is admin. In guest there are no rights, and in editor those of the role `edit`."""

    def __init__(self, cluster, folder):
        self.cluster, self._folder, self._servers = cluster, folder, []
        self._tokens = {user: secrets.token_hex(8) for user in GROUPS}
        self._kubeconfig = folder / "kubeconfig"
        tools = Path(self._program("kubectl")).parent
        self.env = {"KUBECONFIG": str(self._kubeconfig), "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}

    def up(self):
        folder = self._folder
        self._write_credentials()
        self._start("etcd", self._program("etcd"), f"--data-dir={folder}/etcd")
        self._start(
            "apiserver",
            self._program("kube-apiserver"),
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={lab.Lab.lan(lab.CONTROLLER)}",
            f"--tls-cert-file={folder}/cert.pem",
            f"--tls-private-key-file={folder}/key.pem",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",  # nothing here would lift the not-ready taint
            "--kubelet-preferred-address-types=InternalIP",
            # The API server then passes exec's WebSocket on to the kubelet, and does not translate it into SPDY.
            "--feature-gates=TranslateStreamCloseWebsocketRequests=false",
        )
        self._await("the API server", "get", "--raw=/readyz")
        common = (f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start("controllers", self._program("kube-controller-manager"), *common, f"--controllers={CONTROLLERS}")
        self._start("scheduler", self._program("kube-scheduler"), *common)
        arguments = (self.cluster.lab.name, len(self.cluster.hosts), folder, SERVER, self._tokens["admin"])
        self._start("kubelet", sys.executable, "-m", "tests.support.kubelet", *arguments)
        self._await("the controllers", "get", "serviceaccount/default")
        self._await("the nodes", "get", *(f"node/{host}" for host in self.cluster.hosts))
        self.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
        return self

    def down(self):
        for server in self._servers:
            server.kill()
            server.wait()

    def ddpctl(self, *args, env=None, **options):
        return self.cluster.ddpctl(*args, env={**self.env, **(env or {})}, **options)

    def popen(self, *args, **options):
        return self.cluster.popen(*args, env=self.env, **options)

    def kubectl(self, *args, check=True, **options):
        return self.cluster.run("kubectl", *args, env=self.env, check=check, **options)

    def get(self, *args):
        return self.kubectl("get", *args, "--output=json").json()["items"]

    @staticmethod
    def _program(name):
        return need_program(name, TOOLS / "kube/bin")

    def _start(self, name, *argv):
        with open(self._folder / f"{name}.log", "wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": self.cluster.environment()}
            self._servers.append(subprocess.Popen(self.cluster.command(*argv), cwd=self._folder, **options))

    def _await(self, what, *args):
        def answers():
            assert all(server.poll() is None for server in self._servers), f"see the logs in {self._folder}"
            return self.kubectl(*args, check=False).returncode == 0

        wait_until(answers, what, timeout=240, interval=0.5)

    def _write_credentials(self):
        folder = self._folder
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-addext"]
        request += ["subjectAltName=IP:127.0.0.1", "-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
        subprocess.run([need_program("openssl"), *request], check=True, capture_output=True)
        rows = (f"{token},{user},{user},{GROUPS[user]}\n" for user, token in self._tokens.items())
        (folder / "tokens.csv").write_text("".join(rows))
        cluster = {"server": SERVER, "certificate-authority": str(folder / "cert.pem")}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "admin",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}} for user, token in self._tokens.items()],
            "contexts": [{"name": user, "context": {"cluster": "lab", "user": user}} for user in GROUPS],
        }
        self._kubeconfig.write_text(json.dumps(kubeconfig))

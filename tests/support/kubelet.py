"""Stands in for the kubelets of a lab's hosts: registers the nodes, runs their pods, and serves their logs and exec.

    python -m tests.support.kubelet LAB HOSTS FOLDER SERVER TOKEN

A pod has its host's address, so a node takes one pod at a time. Each node claims two GPUs that do not exist.
In place of cluster DNS, each pod's /etc/hosts is kept equal to the ready endpoints that the real controller publishes.
"""

import contextlib
import http.client
import http.server
import json
import ssl
import sys
import threading
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support.kubeexec import serve_exec
from tests.support.kubepod import Container
from tests.support.lab import CONTROLLER, Lab

PORT = 10250


class Api:
    def __init__(self, server, token, folder):
        context = ssl.create_default_context(cafile=folder / "cert.pem")
        self._connection = http.client.HTTPSConnection(urlsplit(server).netloc, context=context)
        self._token = token

    def call(self, method, path, body=None):
        """None if the object has gone or changed meanwhile."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        self._connection.request(method, path, body and json.dumps(body), headers)
        response = self._connection.getresponse()
        reply = json.load(response)
        assert response.status < 300 or response.status in (404, 409), reply
        return reply if response.status < 300 else None


class Kubelet:
    def __init__(self, lab, api, folder):
        self._lab, self._api, self._folder = lab, api, folder
        self.containers = {}  # by namespace and name
        self._reported = {}

    def register(self, host):
        room = {"cpu": "8", "memory": "64Gi", "pods": "1", "nvidia.com/gpu": "2"}
        status = {
            "capacity": room,
            "allocatable": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": self._lab.lan(CONTROLLER)}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
        }
        metadata = {"name": f"node{host}", "labels": {"kubernetes.io/hostname": f"node{host}"}}
        self._api.call("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})

    def step(self):
        pods = [pod for pod in self._api.call("GET", "/api/v1/pods")["items"] if pod["spec"].get("nodeName")]
        slices = self._api.call("GET", "/apis/discovery.k8s.io/v1/endpointslices")["items"] if pods else []
        present = {(pod["metadata"]["namespace"], pod["metadata"]["name"]): pod for pod in pods}
        for key in self.containers.keys() - present.keys():
            self.containers.pop(key).kill()
        for key, pod in present.items():
            if key not in self.containers:
                host = int(pod["spec"]["nodeName"].removeprefix("node"))
                self.containers[key] = Container(pod, self._lab, host, self._folder / pod["metadata"]["uid"])
            self._sync(pod, self.containers[key], slices)

    def _sync(self, pod, container, slices):
        metadata = pod["metadata"]
        space = f"/api/v1/namespaces/{metadata['namespace']}"
        container.write_hosts(_records(slices, metadata["namespace"]))
        if "deletionTimestamp" in metadata:
            container.stop(metadata["deletionGracePeriodSeconds"])
        else:
            container.start(lambda kind, name: self._api.call("GET", f"{space}/{kind}/{name}"))
        status = container.status()
        if status != self._reported.get(metadata["uid"]):
            self._api.call("PATCH", f"{space}/pods/{metadata['name']}/status", {"status": status})
            self._reported[metadata["uid"]] = status
        if "deletionTimestamp" in metadata and status["phase"] in ("Succeeded", "Failed"):
            self._api.call("DELETE", f"{space}/pods/{metadata['name']}", {"gracePeriodSeconds": 0})


def _records(slices, namespace):
    for item in slices:
        service = item["metadata"]["labels"]["kubernetes.io/service-name"]
        for endpoint in (item["endpoints"] or []) if item["metadata"]["namespace"] == namespace else []:
            if endpoint["conditions"].get("ready") and "hostname" in endpoint:
                name = f"{endpoint['hostname']}.{service}"
                yield f"{endpoint['addresses'][0]} {name}.{namespace}.svc.cluster.local {name}\n"


class Streams(http.server.BaseHTTPRequestHandler):
    """GET /containerLogs/NAMESPACE/POD/CONTAINER and /exec/NAMESPACE/POD/CONTAINER, which the API server asks for."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        container = self.server.kubelet.containers.get(tuple(url.path.split("/")[2:4]))
        if not container or not container.started:
            return self.send_error(400, "the container is waiting to start")
        if url.path.startswith("/exec/"):
            return serve_exec(self, container.command(parse_qs(url.query, keep_blank_values=True)["command"]))
        self.send_response(200)
        self.end_headers()
        sent = max(0, len(container.log) - int(query.get("tailLines", sys.maxsize)))
        since = query.get("sinceTime", "").removesuffix("Z")
        breaks = container.stream_breaks
        with contextlib.suppress(OSError):
            while True:
                last = container.finished or "follow" not in query or breaks != container.stream_breaks
                lines = container.log[sent:]
                sent += len(lines)
                stamped = "timestamps" in query
                self.wfile.write(b"".join(f"{at} ".encode() * stamped + line for at, line in lines if at >= since))
                if last:
                    return
                time.sleep(0.05)

    def log_message(self, *_):
        pass


def main():
    name, hosts, folder, server, token = sys.argv[1:]
    lab, folder = Lab(name), Path(folder)
    kubelet = Kubelet(lab, Api(server, token, folder), lab.state / "pods")
    logs = http.server.ThreadingHTTPServer((lab.lan(CONTROLLER), PORT), Streams)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    logs.socket, logs.kubelet = context.wrap_socket(logs.socket, server_side=True), kubelet
    threading.Thread(target=logs.serve_forever, daemon=True).start()
    for host in range(1, int(hosts) + 1):
        kubelet.register(host)
    while True:
        kubelet.step()
        time.sleep(0.2)


if __name__ == "__main__":
    main()

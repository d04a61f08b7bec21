"""Running kubectl, with the user's own kubeconfig."""

import contextlib
import json
import logging
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from launcher.config.kubernetes import Kubernetes
from launcher.contract.errors import Finding, Refused, Unreachable
from launcher.kube.manifests import as_text
from launcher.kube.names import CONTAINER, Object
from launcher.remote.process import ProcessChannel

_TIMEOUT = 60.0
_NO_CLUSTER = re.compile(
    r"Unable to connect|connection to the server|dial tcp|server API group list|must be logged in|Unauthorized"
    r"|context .*(not found|not exist)|context was not found|error loading config|getting credentials"
    r"|TLS handshake|connection (refused|reset)|ServiceUnavailable|unexpected EOF"
)

log = logging.getLogger(__name__)


class Denied(Refused):
    """The API server refused a request."""

    def __init__(self, message: str) -> None:
        found = re.search(r"\((Forbidden|NotFound|AlreadyExists)\)", message)
        self.reason = found[1] if found else "Invalid"
        remedy = "correct it in [kubernetes]; `ddpctl plan` shows the manifests"
        if re.search(r'namespaces "\S+" not found', message):
            remedy = "create it with `kubectl create namespace`, or correct `namespace` in [kubernetes]"
        elif self.reason == "AlreadyExists":
            remedy = "ddpctl leaves what it did not make: set another `name` in [job], or delete that object"
        elif self.reason == "Forbidden":
            remedy = "ask the cluster's administrator; `ddpctl doctor` lists the rights that are missing"
        said = re.sub(r'Error from server( \(\w+\))?: |error when creating "STDIN": |^error: ', "", message)
        super().__init__(Finding(f"Kubernetes refused: {said}", remedy))


class Kubectl:
    def __init__(self, cluster: Kubernetes) -> None:
        self._namespace = cluster.namespace
        options = {"context": cluster.context, "namespace": cluster.namespace}
        self.options = [f"--{name}={value}" for name, value in options.items() if value]

    def run(self, *args: str, text: str = "", timeout: float = _TIMEOUT) -> str:
        try:
            done = subprocess.run(self._argv(args), input=text.encode(), capture_output=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise _unreachable(f"kubectl {args[0]} got no answer in {timeout:g} s") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            # Without the client library's own log lines, which repeat the error at length.
            said = " ".join(line.strip() for line in lines if not re.match(r"[IWEF]\d{4} |Warning: ", line)).strip()
            said = said or f"kubectl {args[0]} exited with code {done.returncode}"
            log.debug("kubectl %s failed: %s", args[0], said)
            raise _unreachable(said) if _NO_CLUSTER.search(said) and "(InternalError)" not in said else Denied(said)
        return done.stdout.decode(errors="replace")

    def get(self, *args: str) -> list[Object]:
        return _items(self.run("get", *args, "--output=json"))

    def create(self, objects: Sequence[Object], *options: str) -> list[Object]:
        """Create the objects, which go to kubectl on stdin and never in argv."""
        return _items(self.run("create", "--filename=-", "--output=json", *options, text=as_text(objects)))

    def namespace(self) -> str:
        return self._namespace or self.run("config", "view", "--minify", "-o=jsonpath={..namespace}") or "default"

    def start(self, *args: str) -> "subprocess.Popen[bytes]":
        """Start kubectl. The caller reads its stdout, and ends it."""
        nothing = subprocess.DEVNULL
        return subprocess.Popen(self._argv(args), stdin=nothing, stdout=subprocess.PIPE, stderr=nothing)

    def exec(self, pod: str, argv: Sequence[str]) -> ProcessChannel:
        """A channel to a new process in the job's container."""
        return ProcessChannel(self._argv(["exec", pod, f"--container={CONTAINER}", "--stdin", "--", *argv]))

    @contextlib.contextmanager
    def proxy(self, path: str) -> Iterator[str]:
        """A loopback URL for `path` on the API server. It carries the user's rights, so it reaches nothing else."""
        with self.start("proxy", "--port=0", "--append-server-path", f"--accept-paths=^{re.escape(path)}/") as proxy:
            try:
                assert proxy.stdout
                found = re.search(rb"127\.0\.0\.1:\d+", proxy.stdout.readline())
                if not found:
                    raise _unreachable("kubectl proxy did not start")
                yield f"http://{found[0].decode()}{path}"
            finally:
                proxy.kill()

    def _argv(self, args: Sequence[str]) -> list[str]:
        program = shutil.which("kubectl")
        if not program:
            raise Refused(Finding("kubectl is not on PATH", "install it: https://kubernetes.io/docs/tasks/tools/"))
        log.debug("kubectl %.300s", shlex.join([*self.options, *args]).replace("\n", " "))
        return [program, *self.options, *args]


def _unreachable(said: str) -> Unreachable:
    remedy = "make `kubectl get pods` work; KUBECONFIG, and `context` in [kubernetes], choose the cluster"
    return Unreachable(Finding(f"the cluster cannot be reached: {said}", remedy))


def _items(text: str) -> list[Object]:
    """Parse kubectl's output, which is a list, or objects one after another."""
    items: list[Object] = []
    decoder = json.JSONDecoder()
    while text := text.lstrip():
        found, end = decoder.raw_decode(text)
        items += (found["items"] or []) if found["kind"].endswith("List") else [found]
        text = text[end:]
    return items

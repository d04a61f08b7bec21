"""From a hosts file to Kubernetes objects. Pure: it asks no cluster."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from launcher.config.kubernetes import Kubernetes
from launcher.config.model import Config, Program
from launcher.contract.plan import Source
from launcher.contract.pods import ALL_ENDING, END_THE_REST, SETTINGS_VARIABLE, PodSettings
from launcher.contract.records import to_data
from launcher.kube.archives import runtime
from launcher.kube.names import CONTAINER, INDEX, JOB_UID, Object, labels, secret_name
from launcher.plan.launch import api_address
from launcher.plan.roles import DEFAULT_MASTER_PORT
from launcher.plan.variables import INTERFACE_VARIABLES, for_interface
from launcher.remote import bundle
from launcher.serve.options import LINK_KEY

_RUNTIME = "/ddpctl/lib/runtime.zip"
_LIBRARY, _STATE, _WORKDIR = "/ddpctl/lib", "/ddpctl/run", "/ddpctl/work"
SERVER_MODULES = (
    "torch",
    "transformers",
    "accelerate",
    "zmq",
    "starlette",
    "uvicorn",
    "pydantic",
    "llguidance",
    "prometheus_client",
)


def pod_settings(config: Config, cluster: Kubernetes, name: str, *, shipped: bool) -> PodSettings:
    job = config.job
    taken = config.api.port if config.api else None
    wanted = job.master_port or DEFAULT_MASTER_PORT
    port = wanted + 1 if wanted == taken else wanted
    return PodSettings(
        name=name,
        nodes=cluster.nodes,
        procs=cluster.ranks_per_node,
        master_port=port,
        hub_port=next(other for other in (port + 1, port - 1, port - 2) if other != taken and other < 65536),
        start_timeout=cluster.start_timeout,
        stop_grace=job.stop_grace,
        peer_timeout=job.peer_timeout,
        max_restarts=job.max_restarts,
        secrets=job.secrets,
        code=_LIBRARY if shipped else "",
        job=job.name,
        library=host_code(),
        needs=SERVER_MODULES if config.serve else ("torch",),
        hang_after=job.hang_after,
        on_hang=job.on_hang,
        shared=job.shared,
        restart_args=job.restart_args,
        host_wait=job.host_wait if job.on_lost_host == "wait" else None,
        on_exit=job.on_exit,
        forms_group=not config.serve,
        health_url=f"http://{api_address(config)}{config.api.health}" if config.api else None,
    )


def own_program(module: str, *args: str) -> Program:
    """One of ddpctl's own modules, as what the ranks run."""
    return Program(f"{host_code()}/{bundle.RUNNER}", args=(module, *args))


def host_code() -> str:
    """Where a pod unpacks the host code, which is also where an agent looks for it."""
    return f"{_STATE}/lib/{bundle.digest()}"


def render(
    config: Config, cluster: Kubernetes, name: str, parts: Sequence[bytes], source: Source | None = None
) -> list[Object]:
    """The job's objects, the Service first and the Job last. The Secret is made apart, so that it is never printed."""
    settings = pod_settings(config, cluster, name, shipped=bool(parts))._replace(source=source or Source())
    files = {**runtime(), **{f"part-{number:02}": part for number, part in enumerate(parts)}}
    maps = [
        _object("v1", "ConfigMap", name, cluster, f"{name}-ddpctl-{file.removesuffix('.zip')}")
        | {"binaryData": {file: base64.b64encode(content).decode()}}
        for file, content in files.items()
    ]
    service = {
        "clusterIP": "None",
        # Pods must find each other before any is ready.
        "publishNotReadyAddresses": True,
        "selector": labels(name),
        "ports": [{"name": "master", "port": settings.master_port}, {"name": "hub", "port": settings.hub_port}],
    }
    pod = _pod(config, cluster, settings, [item["metadata"]["name"] for item in maps])
    return [
        _object("v1", "Service", name, cluster) | {"spec": service},
        *maps,
        _object("batch/v1", "Job", name, cluster) | {"spec": _job(settings, pod)},
    ]


def secret(cluster: Kubernetes, name: str, values: Mapping[str, str]) -> Object:
    data = {key: base64.b64encode(value.encode(errors="surrogateescape")).decode() for key, value in values.items()}
    return _object("v1", "Secret", name, cluster, secret_name(name)) | {"data": data}


def as_text(objects: Sequence[Object]) -> str:
    """The objects as JSON, because YAML readers disagree on whether `1e4` and `no` are text."""
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2) + "\n"


def rank_argv(program: Program, cluster: Kubernetes) -> list[str]:
    what = ["-m", program.module] if program.module else [program.script or ""]
    return [*(program.command or (_python(cluster), *what)), *program.args]


def merge(base: Any, overlay: Any) -> Any:
    """Tables merge. In a list of tables, one with a known name merges and others are added. All else is replaced."""
    if isinstance(base, dict) and isinstance(overlay, Mapping):
        return base | {key: merge(base.get(key), value) for key, value in overlay.items()}
    if isinstance(base, list) and isinstance(overlay, list) and all(isinstance(i, Mapping) for i in base + overlay):
        named = {item["name"]: item for item in overlay if isinstance(item.get("name"), str)}
        known = [item.get("name") for item in base]
        added = [item for item in overlay if "name" not in item or item["name"] not in known]
        return [merge(item, named.get(item.get("name"), {})) for item in base] + added
    return overlay


def _object(version: str, kind: str, name: str, cluster: Kubernetes, own_name: str = "") -> Object:
    metadata = {"name": own_name or name, "namespace": cluster.namespace, "labels": labels(name)}
    return {"apiVersion": version, "kind": kind, "metadata": _given(metadata)}


def _job(settings: PodSettings, pod: Object) -> Object:
    def on_exit(action: str, operator: str, code: int) -> Object:
        return {"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": operator, "values": [code]}}

    # Failing the Job deletes the pods that still run, and their logs. So pods that end together fail only their index.
    rules = [on_exit("FailIndex", "In", ALL_ENDING)]
    if settings.max_restarts:
        rules.append(on_exit("FailJob", "In", END_THE_REST))
    else:
        rules.append(on_exit("FailJob", "NotIn", ALL_ENDING))
        rules.append({"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]})
    return {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        "backoffLimitPerIndex": settings.max_restarts,
        "podFailurePolicy": {"rules": rules},
        "template": {"metadata": {"labels": labels(settings.name)}, "spec": pod},
    }


def _pod(config: Config, cluster: Kubernetes, settings: PodSettings, maps: list[str]) -> Object:
    workdir = cluster.workdir or (_WORKDIR if settings.code else None)
    volumes = [
        {
            "name": "ddpctl-lib",
            "mountPath": _LIBRARY,
            "projected": {"sources": [{"configMap": {"name": m}} for m in maps]},
        },
        {"name": "ddpctl-run", "mountPath": _STATE, "emptyDir": {}},
        {"name": "ddpctl-shm", "mountPath": "/dev/shm", "emptyDir": {"medium": "Memory", "sizeLimit": cluster.shm}},
    ]
    own = [{"name": f"volume-{number}", **volume} for number, volume in enumerate(cluster.volumes)]
    if settings.code and not any(f"{workdir}/".startswith(f"{v['mountPath'].rstrip('/')}/") for v in own):
        volumes.append({"name": "ddpctl-work", "mountPath": workdir or "", "emptyDir": {}})
    paths = [volume["mountPath"] for volume in own]
    mounted: list[Object] = [*(volume for volume in volumes if volume["mountPath"] not in paths), *own]
    of_mount = ("mountPath", "readOnly", "subPath")
    gpus = {"limits": {cluster.gpu_resource: str(cluster.gpus)}} if cluster.gpus else {}
    container = {
        "name": CONTAINER,
        "image": cluster.image,
        "workingDir": workdir,
        "command": [_literal(_python(cluster)), _RUNTIME, "pod", _STATE],
        "args": [*_torchrun(config, cluster, settings), "--", *map(_literal, rank_argv(config.job.program, cluster))],
        "env": _env(cluster, settings),
        "resources": merge(dict(cluster.resources), gpus),
        "volumeMounts": [{k: v for k, v in volume.items() if k in ("name", *of_mount)} for volume in mounted],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "restartPolicy": "Never",
        "subdomain": settings.name,
        # Beyond the ranks' own grace time, so that their last lines reach the log.
        "terminationGracePeriodSeconds": math.ceil(settings.stop_grace) + 5,
        "dnsPolicy": "ClusterFirstWithHostNet" if cluster.pod.get("hostNetwork") else None,
        "nodeSelector": dict(cluster.node_selector),
        "tolerations": list(cluster.tolerations),
        "imagePullSecrets": [{"name": name} for name in cluster.image_pull_secrets],
        "containers": [_given(container)],
        "volumes": [{k: v for k, v in volume.items() if k not in of_mount} for volume in mounted],
    }
    return dict(merge(_given(spec), cluster.pod))


def _torchrun(config: Config, cluster: Kubernetes, settings: PodSettings) -> list[str]:
    if config.serve:  # the server starts its ranks directly, as it does on SSH hosts
        return []
    # The static rendezvous also gives this timeout to the store that the ranks then use.
    conf = {
        "timeout": str(max(1800, math.ceil(settings.start_timeout))),
        **(config.torchrun.conf if config.torchrun else {}),
    }
    return [
        *(_literal(_python(cluster)), "-m", "torch.distributed.run"),
        f"--nnodes={settings.nodes}",
        f"--nproc-per-node={settings.procs}",
        "--node-rank=$(NODE_RANK)",
        f"--master-addr={settings.master}",
        f"--master-port={settings.master_port}",
        "--rdzv-id=$(DDPCTL_JOB_UID)",
        _literal(f"--rdzv-conf={','.join(f'{name}={value}' for name, value in conf.items())}"),
    ]


def _env(cluster: Kubernetes, settings: PodSettings) -> list[Object]:
    interfaces = for_interface(cluster.network) if cluster.network else dict.fromkeys(INTERFACE_VARIABLES, "eth0")
    values = {
        "MASTER_ADDR": settings.master,
        "MASTER_PORT": str(settings.master_port),
        "PYTHONUNBUFFERED": "1",
        **interfaces,
        **cluster.env,
        "DDPCTL_HOME": _STATE,  # where an agent finds the run directory
        SETTINGS_VARIABLE: json.dumps(to_data(settings)),
    }
    fields = {"NODE_RANK": f"metadata.annotations['{INDEX}']", "DDPCTL_JOB_UID": f"metadata.labels['{JOB_UID}']"}
    secrets: dict[str, Object] = {
        name: {"secretKeyRef": {"name": secret_name(settings.name), "key": name}} for name in settings.secrets
    }
    if settings.needs == SERVER_MODULES:  # manifests that are applied by hand come without it
        secrets[LINK_KEY] = {"secretKeyRef": {"name": secret_name(settings.name), "key": LINK_KEY, "optional": True}}
    return [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
        *(
            {"name": name, "value": _literal(value)}
            for name, value in values.items()
            if value or name not in interfaces
        ),
        *({"name": name, "valueFrom": source} for name, source in secrets.items()),
    ]


def _python(cluster: Kubernetes) -> str:
    return cluster.python or "python3"


def _literal(text: str) -> str:
    """Escape text for the kubelet, which replaces $(NAME) in commands and values, and reads $$ as $."""
    return text.replace("$", "$$")


def _given(fields: Mapping[str, Any]) -> Object:
    return {name: value for name, value in fields.items() if value}

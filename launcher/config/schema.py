"""Every key of a hosts file. The reference in docs/hosts-file.md is tested against this table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.config import names, settings
from launcher.config.ranges import MAX_HOSTS
from launcher.config.source import Key, Source, fold
from launcher.config.values import (
    Invalid,
    Reader,
    argv,
    choice,
    closest,
    duration,
    integer,
    list_of,
    matching,
    size,
    table_of,
    text,
    word,
)

Table = dict[str, Any]


class Setting(NamedTuple):
    read: Reader[Any]
    example: str  # valid TOML, shown when a value is refused
    required: bool = False


_PORT = integer(1, 65535)
_ENV = Setting(table_of(word, settings.variable), '{ NCCL_DEBUG = "WARN" }')
_API_KEY = Setting(settings.variable, '"DDPCTL_API_KEY"')
_ORIGIN = matching(r"(?a)[a-zA-Z][\w+.-]*://[\w.:\[\]-]+/?", "a scheme and a host, with no path and no wildcard")
_PROGRAM = {
    "script": Setting(settings.script, '"train.py"'),
    "module": Setting(matching(r"(?!.*\.py$)\w+(\.\w+)*", "a module's dotted name"), '"pkg.train"'),
    "command": Setting(settings.command, '["uv", "run", "server.py"]'),
    "args": Setting(argv, '["--epochs", 3]'),
}
_DEFAULTS = {
    "python": Setting(settings.host_path, '"~/venv/bin/python"'),
    "workdir": Setting(settings.host_path, '"~/llm"'),
    "activate": Setting(settings.shell_code, '"module load cuda"'),
    "prefix": Setting(settings.command, '["apptainer", "exec", "--nv", "train.sif"]'),
    "procs": Setting(integer(0, 1024), "2"),
    "devices": Setting(settings.devices, "[0, 1]"),
    "network": Setting(settings.network, '"bridge0"'),
    "env": _ENV,
    "rdma": Setting(list_of(settings.rdma_device), '["", "rdma_en2"]'),
    "engine": Setting(choice("torch", "mlx"), '"torch"'),
    "layers": Setting(integer(1, 10_000), "12"),
    "llama_cpp": Setting(settings.host_path, '"~/llama.cpp/build/bin"'),
}

SCHEMA: Mapping[str, Mapping[str, Setting]] = {
    "hosts": {
        "ssh": Setting(text, '"ml@mini2:2222"'),
        "address": Setting(settings.address, '"192.168.5.1"'),
        **_PROGRAM,
        **_DEFAULTS,
    },
    "defaults": _DEFAULTS,
    "job": {
        "name": Setting(names.job_name, '"resnet"'),
        **_PROGRAM,
        "env": _ENV,
        "secrets": Setting(list_of(settings.variable), '["HF_TOKEN"]'),
        "requirements": Setting(settings.project_file, '"requirements.txt"'),
        "setup": Setting(settings.command, '["uv", "sync"]'),
        "on_exit": Setting(settings.command, '["./notify.sh"]'),
        "master_port": Setting(_PORT, "29501"),
        "collectives": Setting(choice("auto", "native", "bridge"), '"bridge"'),
        "bridge_port": Setting(_PORT, "29400"),
        "stop_grace": Setting(duration(0), '"10s"'),
        "peer_timeout": Setting(duration(1), '"60s"'),
        "max_restarts": Setting(integer(0, 1_000_000), "3"),
        "hang_after": Setting(duration(1), '"10m"'),
        "on_hang": Setting(choice("report", "restart", "stop"), '"restart"'),
        "shared": Setting(list_of(settings.shared_path), '["checkpoints/"]'),
        "restart_args": Setting(argv, '["--resume"]'),
        "on_lost_host": Setting(choice("fail", "wait"), '"wait"'),
        "host_wait": Setting(duration(1), '"1h"'),
    },
    "sync": {
        "exclude": Setting(list_of(settings.pattern), '["checkpoints/"]'),
        "include": Setting(list_of(settings.pattern), '["data/small.csv"]'),
        "max_size": Setting(size, '"2GB"'),
    },
    "logs": {
        "max_size": Setting(size, '"1GB"'),
        "keep_runs": Setting(integer(1, 100_000), "50"),
    },
    "api": {
        "port": Setting(_PORT, "8100"),
        "health": Setting(matching(r"/[!-~]*", "a path that starts with /"), '"/health"'),
        "api_key_env": _API_KEY,
    },
    "serve": {
        "model": Setting(text, '"HuggingFaceTB/SmolLM2-135M-Instruct"', required=True),
        "dtype": Setting(choice("auto", "float32", "float16", "bfloat16"), '"float32"'),
        "quantize": Setting(choice("int8", "int4"), '"int8"'),
        "adapter": Setting(text, '"lora/"'),
        "speculation": Setting(choice("ngram", "off"), '"off"'),
        "listen": Setting(matching(r"[\w:][\w.:%-]*", "an address"), '"0.0.0.0"'),
        "port": Setting(_PORT, "8100"),
        "api_key_env": _API_KEY,
        "max_context": Setting(integer(1, 100_000_000), "8192"),
        "max_batch": Setting(integer(1, 100_000), "32"),
        "max_queue": Setting(integer(0, 1_000_000), "256"),
        "name": Setting(text, '"smol"'),
        "cors": Setting(list_of(_ORIGIN), '["http://localhost:3000"]'),
        "runtime": Setting(choice("builtin", "llama.cpp"), '"llama.cpp"'),
    },
    "torchrun": {
        "rendezvous": Setting(choice("c10d", "static", "etcd", "etcd-v2"), '"c10d"'),
        "endpoint": Setting(settings.endpoint, '"10.0.0.9:2379"'),
        "min_hosts": Setting(integer(1, MAX_HOSTS), "2"),
        "conf": Setting(table_of(settings.conf_value, matching(r"\w+", "a plain name")), "{ timeout = 1800 }"),
    },
    "kubernetes": {
        "image": Setting(matching(r"\w\S*", "an image's name"), '"example.org/train:1"', required=True),
        "nodes": Setting(integer(1, MAX_HOSTS), "4"),
        "gpus": Setting(integer(0, 1024), "8"),
        "namespace": Setting(matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a lower-case name"), '"training"'),
        "context": Setting(text, '"research"'),
        "shm": Setting(settings.memory, '"16Gi"'),
        "code": Setting(choice("ship", "image"), '"image"'),
        "start_timeout": Setting(duration(1), '"1h"'),
        "gpu_resource": Setting(matching(r"[\w.-]+/[\w.-]+", "a resource's full name"), '"amd.com/gpu"'),
        "image_pull_secrets": Setting(list_of(text), '["registry"]'),
        "node_selector": Setting(settings.labels, '{ "kubernetes.io/arch" = "amd64" }'),
        "tolerations": Setting(list_of(settings.kubernetes_object), '[{ key = "dedicated", operator = "Exists" }]'),
        "volumes": Setting(list_of(settings.volume), '[{ mountPath = "/scratch", emptyDir = {} }]'),
        "resources": Setting(settings.resources, '{ requests = { cpu = 8, memory = "64Gi" } }'),
        "pod": Setting(settings.kubernetes_object, '{ priorityClassName = "high" }'),
    },
}

# What other launchers call these settings.
_SYNONYMS = {
    **dict.fromkeys(("nproc_per_node", "nproc", "slots", "gpus", "num_gpus", "processes"), "procs"),
    **dict.fromkeys(("user", "host", "hostname", "port"), "ssh"),
    **dict.fromkeys(("ip", "ips", "master_addr"), "address"),
    **dict.fromkeys(("interface", "ifname", "subnet"), "network"),
    **dict.fromkeys(("cwd", "dir", "path"), "workdir"),
    **dict.fromkeys(("environment", "envs"), "env"),
    **dict.fromkeys(("nnodes", "replicas"), "nodes"),
    "venv": "python",
    "k8s": "kubernetes",
}


def read_tables(source: Source) -> dict[str, Table]:
    """The valid settings of each table that the file has, apart from `hosts`."""
    tables = {}
    for name, value in _folded(source, (), source.data).items():
        if name not in SCHEMA:
            source.refuse((name,), f"unknown {'table' if isinstance(value, dict) else 'key'} {name!r}", _hint(name, ""))
        elif name != "hosts":
            tables[name] = read_table(source, (name,), value)
    return tables


def read_table(source: Source, key: Key, raw: Any) -> Table:
    schema, title = SCHEMA[key[0]], f"[{'.'.join(key)}]"
    if not isinstance(raw, dict):
        source.refuse(key, f"{'.'.join(key)} must be a table", f"write {title} on a line, and its keys below it")
        return {}
    given, table = _folded(source, key, raw), {}
    for name, value in given.items():
        if name not in schema:
            remedy = _hint(name, key[0])
            if key[0] == "hosts" and isinstance(value, dict) and not closest(name, ["env"]):
                remedy = 'put a host name that has dots between quotes, as in [hosts."mini1.local"]'
            source.refuse((*key, name), f"unknown key {name!r} in {title}", remedy)
            continue
        try:
            table[name] = schema[name].read(value)
        except Invalid as error:
            inner = (name, error.key) if error.key else (name,)
            remedy = error.remedy or f"for example: {name} = {schema[name].example}"
            source.refuse((*key, *inner), f"{'.'.join(inner)} in {title} {error.cause}", remedy)
    for name, setting in schema.items():
        misspelt = setting.required and name not in given and closest(name, [n for n in given if n not in schema])
        if setting.required and name not in given and not misspelt:
            source.refuse(key, f"{title} needs {name}", f"for example: {name} = {setting.example}")
    return table


def _folded(source: Source, key: Key, raw: Table) -> Table:
    folded: Table = {}
    for name, value in raw.items():
        if fold(name) in folded:
            source.refuse((*key, name), f"{fold(name)} is given twice, once as {name!r}", "keep one of the two")
        folded[fold(name)] = value
    return folded


def _hint(name: str, table: str) -> str:
    known = list(SCHEMA[table] if table else SCHEMA)
    if name == "hosts":
        return "move it to the top of the file, above the first [table]"
    if _SYNONYMS.get(name) in known:
        return f"did you mean {_SYNONYMS[name]}?"
    if name == "port" and table == "job":
        return "did you mean master_port?"
    for wanted in (name, None, _SYNONYMS.get(name)):
        if wanted is None and (near := closest(name, known)):
            return f"did you mean {near}?"
        homes = [f"[{other}]" for other, keys in SCHEMA.items() if wanted in keys and other != "hosts"]
        if homes or wanted in SCHEMA["hosts"]:
            return f"{wanted} belongs in {' or '.join(homes) or 'the table of a host, [hosts.NAME]'}"
    return f"remove it; known here: {', '.join(known)}"

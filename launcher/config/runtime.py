"""Which server runs a model, and the settings that llama.cpp cannot honour."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from launcher.config.conflicts import Conflict, place_of
from launcher.config.hosts import Entry
from launcher.config.model import Config, Serve
from launcher.config.schema import Table

HUB_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+)(?::([\w./-]+))?")
MAX_BATCH = 256  # llama.cpp's limit on sequences

# llama-server's own. It sets memory aside for every request that it may have to run.
_DEFAULTS: Table = {"max_batch": 4, "speculation": "off"}
_NOT_IN_SERVE = {
    "dtype": "remove it: a GGUF file's types are fixed",
    "quantize": "remove it, and choose a GGUF file with the quantisation that you want",
    "max_queue": "remove it: llama-server lets any number of requests wait",
}
_NOT_ON_A_HOST = {
    "engine": "remove it: the host's build of llama.cpp decides",
    "prefix": "remove it, and install llama.cpp on the host",
    "rdma": "remove it: the tunnel between the hosts uses TCP",
}


def is_gguf(model: str, project: Path) -> bool:
    """Judges by the name, and by this machine's files."""
    path = project / os.path.expanduser(model)
    if os.path.isdir(path):
        endings = {os.path.splitext(name)[1].lower() for name in _names_in(path)}
        return ".gguf" in endings and ".safetensors" not in endings
    if os.path.isfile(path) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return True
    on_the_hub = HUB_NAME.fullmatch(model)
    return bool(re.search(r"[._-]gguf[/\\]?$", model, re.IGNORECASE) or (on_the_hub and on_the_hub[2]))


def settle(config: Config) -> Config:
    """Chooses the server for the job's model. llama.cpp needs only one process for all of a host's GPUs."""
    if not (serve := config.serve):
        return config
    chosen = serve.runtime == "llama.cpp" if serve.runtime else is_gguf(serve.model, config.project)
    hosts = tuple(replace(host, one_rank=chosen) for host in config.hosts)
    return replace(config, serve=replace(serve, on_llama_cpp=chosen), hosts=hosts)


def with_llama_defaults(serve: Serve) -> Serve:
    return replace(serve, **{name: value for name, value in _DEFAULTS.items() if name not in serve.given})


def conflicts(config: Config, entries: Sequence[Entry]) -> Iterator[Conflict]:
    serve = config.serve
    if serve and serve.runtime == "builtin" and is_gguf(serve.model, config.project):
        yield ("serve", "runtime"), "the built-in server cannot read a GGUF model", "remove runtime"
    if not serve or not serve.on_llama_cpp:
        return
    if config.kubernetes:
        remedy = "serve the model's safetensors, or run llama-server as the job's own `command`, with [api]"
        yield ("serve", "model"), "GGUF models are not served on Kubernetes", remedy
    yield from _in_serve(serve)
    for host, entry in zip(config.hosts, entries, strict=True):
        for name, remedy in _NOT_ON_A_HOST.items():
            if getattr(host, name):
                yield place_of(entry, name), f"{name} does not apply to llama.cpp", remedy
        if (host.procs or 0) > 1:
            cause = f"procs is {host.procs}, but llama.cpp uses all of a host's GPUs from one process"
            yield place_of(entry, "procs"), cause, "remove procs, and choose GPUs with `devices`"


def _in_serve(serve: Serve) -> Iterator[Conflict]:
    for name, remedy in _NOT_IN_SERVE.items():
        if name in serve.given and getattr(serve, name) != "auto":
            yield ("serve", name), f"{name} does not apply to llama.cpp", remedy
    if serve.max_batch > MAX_BATCH:
        yield ("serve", "max_batch"), f"llama.cpp runs at most {MAX_BATCH} requests at once", "lower max_batch"
    if "," in (serve.name or ""):
        yield ("serve", "name"), "llama-server would split this name at its comma", "remove the comma"
    if len(serve.cors) > 1:
        cause = "llama-server would name all these origins in one header, which browsers reject"
        yield ("serve", "cors"), cause, "keep one origin"


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if os.access(folder, os.R_OK) else []

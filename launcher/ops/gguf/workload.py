"""What `[serve]` launches for a GGUF model: llama-server on the first host, and an RPC worker on each of the others."""

import os
from collections.abc import Sequence

from launcher.config.model import Host, Serve
from launcher.config.runtime import with_llama_defaults
from launcher.contract.bridge import CERTIFICATE_FILE
from launcher.contract.environments import Pythons
from launcher.contract.errors import Finding
from launcher.contract.llama import CACHED_ABOVE, Build, as_field
from launcher.contract.plan import RunPlan
from launcher.contract.wording import size, spans
from launcher.diagnose.checks import Needs
from launcher.models.gguf.placement import GgufPlacement, place, split_arguments
from launcher.ops.context import Context
from launcher.ops.gguf.builds import find_builds
from launcher.ops.gguf.files import Located, locate, locate_adapter, send
from launcher.ops.launch.bridge import make_certificate
from launcher.ops.launch.workload import Assignment
from launcher.ops.serving.transfer import folder_on
from launcher.plan.network import Site
from launcher.serve.options import as_browsers_write, check_exposure

_PROMPT_CACHE = 8 * 2**30  # llama-server's default, which it takes whatever the host has


class LlamaServing:
    has_project = False

    def __init__(self, serve: Serve) -> None:
        self._serve = with_llama_defaults(serve)

    def secrets(self, context: Context) -> dict[str, str]:
        variable = self._serve.api_key_env
        key = os.environ.get(variable, "").strip()
        check_exposure(self._serve.listen, variable, key)
        return {**({variable: key} if key else {}), **context.secrets()}

    def keys(self, run: RunPlan) -> dict[str, str]:
        return {}

    def needs(self, context: Context, hosts: Sequence[Host]) -> Needs:
        return {host.name: () for host in hosts}

    def find_pythons(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        return {}

    def install(self, context: Context, hosts: Sequence[Host], needs: Needs) -> Pythons:
        return {}

    def assign(self, context: Context, sites: Sequence[Site]) -> Assignment:
        serve, (first, *others) = self._serve, sites
        model = locate(context, "model", serve.model, first)
        adapter = locate_adapter(context, serve.adapter, model.gguf, first) if serve.adapter else None
        builds = find_builds(context, serve, sites)
        placement = place(model.gguf, serve, sites, builds)
        _announce(context, serve, placement)
        server = (
            *("launcher.host.llama.server", f"--name={first.name}", f"--api-key-env={serve.api_key_env}"),
            *(f"--worker={site.name}" for site in others),
            *("--", builds[first.name].server, "--model", model.path),
            *(("--lora", as_field(adapter.path)) if adapter else ()),
            *split_arguments(placement, first.name),
            *_settings(serve, placement, first, builds[first.name]),
        )
        workers = {site.name: _worker(site, first.name, builds[site.name], model, placement) for site in others}

        def send_weights() -> None:
            for located in filter(None, (model, adapter)):
                send(context, located, first)

        files = {CERTIFICATE_FILE: make_certificate()} if others else {}
        return Assignment({first.name: server, **workers}, send_weights, files=files)


def _settings(serve: Serve, placement: GgufPlacement, first: Site, build: Build) -> list[str]:
    """Says [serve] to llama-server. `check_builds` has refused a build that lacks an option for a setting."""
    caps_a_request = "--kv-unified-per-slot" in build.options
    spare = first.survey.memory.available - sum(stage.weights for stage in placement.stages if stage.host == first.name)
    options = {
        "--alias": (serve.name or serve.model).replace(",", "_"),
        "--host": serve.listen,
        "--port": serve.port,
        "--parallel": serve.max_batch,
        "--ctx-size": placement.cache_tokens if caps_a_request else placement.context,
    }
    if_known = {
        "--kv-unified-per-slot": placement.context,
        "--cors-origins": as_browsers_write(serve.cors[0]) if serve.cors else "localhost",  # only its own page
        "--spec-type": "none" if serve.speculation == "off" else "ngram-simple",
        "--cache-ram": min(max(spare // 4, 0), _PROMPT_CACHE) >> 20,
        "--fit": "off",
    }
    options |= {name: value for name, value in if_known.items() if name in build.options}
    return ["--kv-unified", "--jinja", "--metrics", *(str(word) for pair in options.items() for word in pair)]


def _worker(site: Site, first: str, build: Build, model: Located, placement: GgufPlacement) -> tuple[str, ...]:
    assert build.worker
    sizes = sorted({size for size in model.gguf.tensors.values() if size > CACHED_ABOVE})
    devices = [stage.device for stage in placement.stages if stage.host == site.name]
    return (
        *("launcher.host.llama.worker", f"--name={site.name}", f"--first={first}"),
        f"--cache={folder_on(site.name, site.survey.identity, model)}",
        f"--tensor-sizes={','.join(map(str, sizes))}",
        *("--", build.worker, "--device", ",".join(devices)),
    )


def _announce(context: Context, serve: Serve, placement: GgufPlacement) -> None:
    count = placement.stages[-1].layers.stop
    for stage in placement.stages:
        layers = f"{'layers' if len(stage.layers) > 1 else 'layer'} {spans(stage.layers)} of {count}"
        context.note(f"{stage.host}: {layers}, {size(stage.weights)} with llama.cpp on {stage.device}")
    if serve.max_context and placement.context < serve.max_context:
        message = f"max_context is {serve.max_context:,}, but the model's limit is {placement.context:,} tokens"
        context.listener(Finding(message, "lower or remove max_context", severity="warning"))

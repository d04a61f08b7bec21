"""Finding the model to serve, splitting it, and putting each host's part there."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.events import Listener, Note
from launcher.contract.wording import size, some, spans
from launcher.host.agent.calls import weights
from launcher.models.converted import as_converted, convert_source
from launcher.models.placement import Placement, place
from launcher.models.source import ModelSource, download, open_folder, open_hub
from launcher.ops.context import Context
from launcher.ops.serving.devices import measure_devices
from launcher.ops.serving.transfer import folder_on, send_slice
from launcher.plan.launch import procs_of
from launcher.plan.network import Site
from launcher.remote.agent import Agent
from launcher.remote.fleet import Fleet
from launcher.serve.weights.lora import read_lora
from launcher.serve.weights.recipe import Recipe, converted


@dataclass(frozen=True)
class SplitModel:
    placement: Placement
    folders: dict[str, str]  # where the model is, or will be, on each host with ranks
    source: ModelSource | None  # None if every host has the model already
    receivers: list[Host]  # the hosts that are sent their layers
    recipe: Recipe  # how `source` is converted first


def split_model(context: Context, serve: Serve, sites: Sequence[Site]) -> SplitModel:
    """Find the model and share out its layers. No weights are downloaded or sent."""
    fleet, listener = context.fleet, context.listener
    surveys = {site.name: site.survey for site in sites}
    procs = {site.name: procs_of(site.host, site.survey) for site in sites}
    hosts = [host for host in context.config.hosts if procs.get(host.name)]
    lora = read_lora(str(context.config.project / os.path.expanduser(serve.adapter))) if serve.adapter else None
    recipe = Recipe(serve.quantize, lora)
    # These two are applied on this machine, so a copy on a host is of no use.
    folders = {} if serve.quantize or lora else _already_there(serve.model, hosts, fleet)
    lacking = [host for host in hosts if host.name not in folders]
    source = _open(serve.model, context.config.project, lacking) if lacking else None
    if source:
        _check_tokenizer(source)
    checkpoint = converted(_one_model(source, folders, hosts, fleet), recipe)
    place(checkpoint, serve, hosts, surveys, procs)  # a model that cannot work is refused before anything is measured
    placement = place(checkpoint, serve, hosts, surveys, procs, measure_devices(context, hosts, surveys, procs))
    _announce(placement, serve, listener)
    receivers = [host for host in lacking if not host.local]
    if source:
        ready = as_converted(source, recipe)
        folders |= {host.name: str(ready.folder) for host in lacking if host.local}
        folders |= {host.name: folder_on(host.name, surveys[host.name].identity, ready) for host in receivers}
    return SplitModel(placement, folders, source, receivers, recipe)


def send_weights(context: Context, model: SplitModel) -> None:
    """Download and convert the model if this machine has not yet, and send each host that lacks it its layers."""
    if model.source is None:
        return
    fetched, shares = (
        convert_source(download(model.source, context.listener), model.recipe, context.listener),
        model.placement.shares,
    )
    context.fleet.each(
        lambda host, agent: send_slice(fetched, shares[host.name].layers, agent, context.listener), model.receivers
    )


def _already_there(model: str, hosts: list[Host], fleet: Fleet) -> dict[str, str]:
    if not (model.startswith(("/", "~")) or PureWindowsPath(model).is_absolute()):
        return {}
    found = fleet.each(lambda host, agent: agent.call(weights.locate, model), hosts)
    return {name: folder for name, folder in found.items() if folder}


def _open(model: str, project: Path, lacking: list[Host]) -> ModelSource:
    folder = project / os.path.expanduser(model)
    if folder.is_dir():
        return open_folder(folder.resolve())
    if folder.exists():
        raise ConfigError(Finding(f"{model} is a file", "give the folder that holds config.json"))
    if model.startswith(("/", "~", ".")) or "\\" in model or ":" in model:
        message = f"the model's folder {model} is neither there nor on this machine"
        raise Refused(Finding(message, "check the model's path", tuple(host.name for host in lacking)))
    return open_hub(model)


def _check_tokenizer(source: ModelSource) -> None:
    """Training often saves the weights alone, which would otherwise show only after the earlier model has stopped."""
    if not any(any(source.folder.glob(pattern)) for pattern in ("tokenizer.*", "vocab*", "*.model", "tekken.json")):
        remedy = "put the model's tokenizer files beside its config.json, as `tokenizer.save_pretrained` does"
        raise Refused(Finding(f"{source.name} has no tokenizer", remedy))


def _one_model(source: ModelSource | None, folders: dict[str, str], hosts: list[Host], fleet: Fleet) -> Checkpoint:
    def describe(host: Host, agent: Agent) -> Checkpoint:
        return agent.call(weights.describe, folders[host.name])

    def outline(checkpoint: Checkpoint) -> object:
        return checkpoint.config, sorted((tensor.name, tensor.dtype, tensor.shape) for tensor in checkpoint.tensors)

    copies = fleet.each(describe, [host for host in hosts if host.name in folders])
    where, model = ("this machine", source.checkpoint) if source else next(iter(copies.items()))
    odd = tuple(name for name, copy in copies.items() if outline(copy) != outline(model))
    if odd:
        raise Refused(Finding(f"the model there differs from the one on {where}", "copy it there again", odd))
    return model


def _announce(placement: Placement, serve: Serve, listener: Listener) -> None:
    kind = serve.quantize or placement.dtype
    for name, share in placement.shares.items():
        noun = "layers" if len(share.layers) > 1 else "layer"
        layers = f"{noun} {spans(share.layers)} of {sum(placement.split)}"
        listener(Note(f"{name}: {layers}, {size(share.weights)} in {kind} on {share.engine}"))
    if placement.speed:
        listener(Note(f"one answer should come at up to {placement.speed:.3g} tokens/s"))
    if fewer := placement.faster:
        listener(Note(f"it also fits on {some(fewer.hosts)} alone, and would come at up to {fewer.speed:.3g} tokens/s"))
    if placement.overdrawn:
        message = "these `layers` need more memory than is free, so a host may swap or end the server"
        listener(Finding(message, "close other programs there", severity="warning"))
    if serve.max_context and placement.context < serve.max_context:
        message = f"max_context is {serve.max_context:,}, but the model's limit is {placement.context:,} tokens"
        listener(Finding(message, "lower or remove max_context", severity="warning"))

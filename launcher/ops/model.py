"""Finding the model to serve, splitting it, and putting each host's part there."""

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from launcher.config.model import Host, Serve
from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.events import Listener, Note
from launcher.contract.records import from_data
from launcher.contract.wording import size, spans
from launcher.models.placement import Placement, place
from launcher.models.source import Source, download, open_folder, open_hub
from launcher.ops.context import Context
from launcher.ops.transfer import folder_on, send_slice
from launcher.plan.launch import procs_of
from launcher.plan.network import Site
from launcher.remote.agent import Agent
from launcher.remote.fleet import Fleet


def spread_model(
    context: Context, serve: Serve, sites: Sequence[Site], *, dry: bool
) -> tuple[Placement, dict[str, str]]:
    """Also returns the model's folder on each host with ranks. If `dry`, no weights are fetched or sent."""
    fleet, listener = context.fleet, context.listener
    surveys = {site.name: site.survey for site in sites}
    procs = {site.name: procs_of(site.host, site.survey) for site in sites}
    hosts = [host for host in context.config.hosts if procs.get(host.name)]
    folders = _already_there(serve.model, hosts, fleet)
    lacking = [host for host in hosts if host.name not in folders]
    source = _open(serve.model, context.config.project, lacking) if lacking else None
    placement = place(_one_model(source, folders, hosts, fleet), serve, hosts, surveys, procs)
    _announce(placement, serve, listener)
    if source:
        remote = [host for host in lacking if not host.local]
        if not dry:
            fetched = download(source, listener)
            fleet.each(
                lambda host, agent: send_slice(fetched, placement.shares[host.name].layers, agent, listener), remote
            )
        folders |= {host.name: str(source.folder) for host in lacking if host.local}
        folders |= {host.name: folder_on(host.name, surveys[host.name].identity, source) for host in remote}
    return placement, folders


def _already_there(model: str, hosts: list[Host], fleet: Fleet) -> dict[str, str]:
    if not (model.startswith(("/", "~")) or PureWindowsPath(model).is_absolute()):
        return {}
    found = fleet.each(lambda host, agent: agent.call("weights.locate", path=model), hosts)
    return {name: folder for name, folder in found.items() if folder}


def _open(model: str, project: Path, lacking: list[Host]) -> Source:
    folder = project / os.path.expanduser(model)
    if folder.is_dir():
        return open_folder(folder.resolve())
    if folder.exists():
        raise ConfigError(Finding(f"{model} is a file", "set `model` to the folder that holds config.json"))
    if model.startswith(("/", "~", ".")) or "\\" in model or ":" in model:
        message = f"the model's folder {model} is neither there nor on this machine"
        raise Refused(Finding(message, "check `model` under [serve]", tuple(host.name for host in lacking)))
    return open_hub(model)


def _one_model(source: Source | None, folders: dict[str, str], hosts: list[Host], fleet: Fleet) -> Checkpoint:
    def describe(host: Host, agent: Agent) -> Checkpoint:
        return from_data(Checkpoint, agent.call("weights.describe", folder=folders[host.name]))

    def outline(checkpoint: Checkpoint) -> object:
        return checkpoint.config, sorted((tensor.name, tensor.dtype, tensor.shape) for tensor in checkpoint.tensors)

    copies = fleet.each(describe, [host for host in hosts if host.name in folders])
    where, model = ("this machine", source.checkpoint) if source else next(iter(copies.items()))
    odd = tuple(name for name, copy in copies.items() if outline(copy) != outline(model))
    if odd:
        raise Refused(Finding(f"the model there differs from the one on {where}", "copy it there again", odd))
    return model


def _announce(placement: Placement, serve: Serve, listener: Listener) -> None:
    for name, share in placement.shares.items():
        layers = f"layer{'s' * (len(share.layers) > 1)} {spans(share.layers)} of {sum(placement.split)}"
        listener(Note(f"{name}: {layers}, {size(share.weights)} in {placement.dtype} on {share.engine}"))
    if placement.overdrawn:
        message = "these `layers` need more memory than is free, so a host may swap or end the server"
        listener(Finding(message, "close other programs there", severity="warning"))
    if serve.max_context and placement.context < serve.max_context:
        message = f"max_context is {serve.max_context:,}, but the model's limit is {placement.context:,} tokens"
        listener(Finding(message, "lower or remove max_context", severity="warning"))

"""The steps that `[serve]` adds to a launch: split the model, put each host's part there, and name the arguments."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

from launcher.config.model import Config, Host, Serve
from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.events import Listener, Note
from launcher.contract.facts import Identity, Survey
from launcher.contract.records import from_data
from launcher.contract.wording import size, spans
from launcher.models.placement import Placement, engine_of, place
from launcher.models.source import Source, download, open_folder, open_hub
from launcher.ops.transfer import folder_on, send_slice
from launcher.remote.agent import Agent
from launcher.remote.fleet import Fleet
from launcher.serve.options import Options, check_exposure

MODULE = "launcher.serve"

_REQUIREMENTS = ("torch==2.13.0", "transformers==5.27.1", "starlette", "uvicorn", "prometheus-client")


def requirements(host: Host, identity: Identity) -> tuple[str, ...]:
    """What the server needs on a host, as pip takes it. MLX hosts need torch too: it joins the stages."""
    if engine_of(host, identity) == "torch":
        return _REQUIREMENTS
    return (*_REQUIREMENTS, "mlx==0.32.5" if identity.family == "darwin" else "mlx[cpu]==0.32.5", "mlx-lm==0.32.2")


def untested_versions(host: Host, survey: Survey) -> Iterator[Finding]:
    """The server reaches into these two libraries' models, so another release may break it."""
    installed = survey.python.packages if survey.python else {}
    for name, _, tested in (spec.partition("==") for spec in requirements(host, survey.identity)):
        found = installed.get(name.replace("-", "_"), tested)
        if name in ("transformers", "mlx-lm") and found != tested:
            message = f"{name} is {found}, but splitting models is tested only with {tested}"
            yield Finding(message, f"install {name}=={tested}, or remove `python`", (host.name,), "warning")


def secrets(serve: Serve) -> dict[str, str]:
    """The variables that the server must get in secret. Refuses to face a network without a key."""
    key = os.environ.get(serve.api_key_env, "").strip()
    check_exposure(serve.listen, serve.api_key_env, key)
    return {serve.api_key_env: key} if key else {}


def prepare(
    config: Config,
    fleet: Fleet,
    surveys: Mapping[str, Survey],
    procs: Mapping[str, int],
    listener: Listener,
    *,
    transfer: bool = True,
) -> dict[str, tuple[str, ...]]:
    """The arguments of `MODULE` for each host with ranks. Without `transfer`, no weights are fetched or sent."""
    serve = config.serve
    assert serve is not None
    hosts = [host for host in config.hosts if procs.get(host.name)]
    folders = _already_there(serve.model, hosts, fleet)
    lacking = [host for host in hosts if host.name not in folders]
    source = _open(serve.model, config.project, lacking) if lacking else None
    checkpoint = _one_model(source, folders, hosts, fleet)
    placement = place(checkpoint, serve, hosts, surveys, procs)
    _announce(placement, serve, listener)
    if source:
        remote = [host for host in lacking if not host.local]
        if transfer:
            fetched = download(source, listener)
            fleet.each(
                lambda host, agent: send_slice(fetched, placement.shares[host.name].layers, agent, listener), remote
            )
        folders |= {host.name: str(source.folder) for host in lacking if host.local}
        folders |= {host.name: folder_on(host.name, surveys[host.name].identity, source) for host in remote}
    return {host.name: _options(config, serve, placement, host, folders[host.name]).arguments() for host in hosts}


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


def _options(config: Config, serve: Serve, placement: Placement, host: Host, folder: str) -> Options:
    return Options(
        model=folder,
        name=serve.model,
        split=",".join(map(str, placement.split)),
        engine=placement.shares[host.name].engine,
        dtype=placement.dtype,
        listen=serve.listen,
        port=serve.port,
        api_key_env=serve.api_key_env,
        max_context=placement.context,
        cache_tokens=placement.cache_tokens,
        max_batch=serve.max_batch,
        max_queue=serve.max_queue,
        timeout=config.job.peer_timeout,
    )

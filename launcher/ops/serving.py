"""The steps that `[serve]` adds to a launch: split the model, put each host's part there, and name the arguments."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

from launcher.config.model import Config, Host, Serve
from launcher.contract.checkpoint import Checkpoint
from launcher.contract.errors import ConfigError, Finding, Refused
from launcher.contract.events import Listener, Note, Progress
from launcher.contract.facts import Identity, Survey
from launcher.contract.records import from_data
from launcher.contract.wording import size, spans
from launcher.models.placement import Placement, engine_of, place
from launcher.models.slices import Piece, slice_for
from launcher.models.source import Source, download, open_folder, open_hub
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
            source = download(source, listener)
            _send_slices(source, placement, remote, fleet, listener)
        for host in lacking:
            folders[host.name] = _folder_on(host, surveys[host.name].identity, source)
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


def _send_slices(source: Source, placement: Placement, hosts: list[Host], fleet: Fleet, listener: Listener) -> None:
    def send(host: Host, agent: Agent) -> None:
        place = _place(host, source)
        pieces = slice_for(source, placement.shares[host.name].layers)
        arrived = agent.call("weights.prepare", place=place, sizes={piece.name: piece.size for piece in pieces})
        todo = [(piece, _resume_at(piece, *arrived[piece.name])) for piece in pieces if piece.name in arrived]
        task, done, total = f"sending weights to {host.name}", 0, sum(piece.size - offset for piece, offset in todo)
        with agent.pipeline(depth=4) as post:
            for piece, offset in todo:
                for chunk in piece.chunks(offset):
                    last = offset + len(chunk) == piece.size
                    post("weights.write", blob=chunk, place=[*place, piece.name], offset=offset, last=last)
                    listener(Progress(task, done, total))
                    offset, done = offset + len(chunk), done + len(chunk)
        if todo:
            listener(Progress(task, total, total))

    fleet.each(send, hosts)


def _resume_at(piece: Piece, length: int, digest: str) -> int:
    if length >= piece.size:
        return 0
    hashed = hashlib.sha256()
    for chunk in piece.chunks(0, length):
        hashed.update(chunk)
    return length if hashed.hexdigest() == digest else 0


def _place(host: Host, source: Source) -> list[str]:
    """Within a host's store of models. It has the host's name in it, because hosts may share a home."""

    def folder(name: str) -> str:
        readable = re.sub(r"[^A-Za-z0-9_-]+", "-", re.split(r"[/\\]", name)[-1])[:40]
        return f"{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"

    return [folder(host.name), folder(source.name), source.version]


def _folder_on(host: Host, identity: Identity, source: Source) -> str:
    if host.local:
        return str(source.folder)
    return ("\\" if identity.family == "windows" else "/").join([identity.state, "models", *_place(host, source)])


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

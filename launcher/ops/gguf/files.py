"""Finding a GGUF model or adapter, and putting it on the first host. The workers get their tensors from there."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from launcher.config.runtime import HUB_NAME
from launcher.config.settings import is_absolute
from launcher.contract.errors import Finding, Refused
from launcher.contract.gguf import Gguf
from launcher.host.agent.calls import llama
from launcher.models.gguf.source import GgufSource, download, open_hub, open_path
from launcher.models.slices import SliceFile
from launcher.ops.context import Context
from launcher.ops.serving.transfer import folder_on, send_pieces
from launcher.plan.network import Site


@dataclass(frozen=True)
class Located:
    name: str
    version: str
    gguf: Gguf
    path: str  # where its first file is, or will be, on the first host
    source: GgufSource | None = None  # None if that host has it already


def locate(context: Context, setting: str, given: str, first: Site) -> Located:
    """Read the headers of what `setting` names. Nothing is downloaded or sent."""
    separator = "\\" if first.survey.identity.family == "windows" else "/"
    there = context.fleet.agent(first.host).call(llama.read_model, given) if is_absolute(given) else None
    if there:
        folder, gguf = there
        version = hashlib.sha256(repr(gguf).encode()).hexdigest()[:12]
        return Located(given, version, gguf, separator.join([folder, gguf.files[0].name]))
    source = _open(setting, given, context.config.project, first.name)
    folder = str(source.folder) if first.host.local else folder_on(first.name, first.survey.identity, source)
    path = separator.join([folder, source.gguf.files[0].name])
    return Located(source.name, source.version, source.gguf, path, source)


def locate_adapter(context: Context, given: str, model: Gguf, first: Site) -> Located:
    if (context.config.project / os.path.expanduser(given) / "adapter_config.json").exists():
        remedy = "convert it with llama.cpp's convert_lora_to_gguf.py, and set `adapter` to the file that this writes"
        raise Refused(Finding(f"{given} is a PEFT folder, which llama.cpp cannot read", remedy))
    adapter = locate(context, "adapter", given, first)
    if not adapter.gguf.is_adapter or adapter.gguf.architecture != model.architecture:
        message = f"{given} is not an adapter for a model of the architecture {model.architecture}"
        raise Refused(Finding(message, "check `adapter` under [serve]"))
    return adapter


def send(context: Context, located: Located, first: Site) -> None:
    if not (source := located.source):
        return
    download(source, context.listener)
    if not first.host.local:
        pieces = [SliceFile(f.name, stretches=((source.folder / f.name, 0, f.size),)) for f in source.gguf.files]
        context.fleet.each(lambda host, agent: send_pieces(source, pieces, agent, context.listener), [first.host])


def _open(setting: str, given: str, project: Path, first: str) -> GgufSource:
    path = project / os.path.expanduser(given)
    if os.path.exists(path):
        return open_path(Path(os.path.abspath(path)))  # links are kept, since a split file's name leads to the others
    on_the_hub = HUB_NAME.fullmatch(given)
    if on_the_hub and (on_the_hub[2] or not given.endswith(".gguf")):
        return open_hub(on_the_hub[1], on_the_hub[2])
    where = f"on {first} or on this machine" if is_absolute(given) else f"in {project}"
    remedy = f"check `{setting}` under [serve]; a model on the hub is named as in OWNER/NAME:Q4_K_M"
    raise Refused(Finding(f"there is no {given} {where}", remedy))

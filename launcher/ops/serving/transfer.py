"""Sending a host its part of a model."""

import hashlib
import os
import re
from collections.abc import Sequence
from typing import Protocol

from launcher.contract.blocks import BLOCK, FileInfo
from launcher.contract.events import Listener, Progress
from launcher.contract.facts import Identity
from launcher.host.agent.calls import transfer as host_transfer
from launcher.host.agent.calls import weights
from launcher.models.slices import SliceFile, slice_for
from launcher.models.source import ModelSource
from launcher.remote import transfer
from launcher.remote.agent import Agent


class Stored(Protocol):
    """What gives a model its place in a host's store."""

    @property
    def name(self) -> str: ...

    @property
    def version(self) -> str: ...


def send_slice(source: ModelSource, layers: range, agent: Agent, listener: Listener) -> None:
    send_pieces(source, slice_for(source, layers), agent, listener)


def send_pieces(source: Stored, pieces: Sequence[SliceFile], agent: Agent, listener: Listener) -> None:
    folder = folder_on(agent.name, agent.identity, source)
    wanted = agent.call(weights.prepare, _place(agent.name, source), {piece.name: piece.size for piece in pieces})
    todo = [_as_source(piece) for piece in pieces if piece.name in wanted]
    task, done, total = f"sending weights to {agent.name}", 0, sum(each.info.size for each in todo)

    def count(size: int) -> None:
        nonlocal done
        listener(Progress(task, done, total))
        done += size

    for each in todo:
        missing = transfer.begin(agent, folder, [each])
        total -= each.info.size - transfer.bytes_in([each], missing)
        transfer.send_blocks(agent, [each], missing, count)
        agent.call(host_transfer.finish, rename=True)
    if todo:
        listener(Progress(task, total, total))


def folder_on(host: str, identity: Identity, source: Stored) -> str:
    return ("\\" if identity.family == "windows" else "/").join([identity.state, "models", *_place(host, source)])


def _as_source(piece: SliceFile) -> transfer.Source:
    def read(index: int) -> bytes:
        return b"".join(piece.chunks(index * BLOCK, min((index + 1) * BLOCK, piece.size)))

    return transfer.Source(FileInfo(piece.name, piece.size), read)


def _place(host: str, source: Stored) -> list[str]:
    """The model's path in a host's store. It includes the host's name, because hosts may share a home."""

    def folder(name: str) -> str:
        readable = re.sub(r"[^A-Za-z0-9_-]+", "-", re.split(r"[/\\]", name)[-1])[:40]
        return f"{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"

    return [folder(host), folder(source.name), source.version]

"""Sending a host its part of a model."""

import hashlib
import os
import re

from launcher.contract.events import Listener, Progress
from launcher.contract.facts import Identity
from launcher.models.slices import Piece, slice_for
from launcher.models.source import Source
from launcher.remote.agent import Agent


def send_slice(source: Source, layers: range, agent: Agent, listener: Listener) -> None:
    place, pieces = _place(agent.name, source), slice_for(source, layers)
    arrived = agent.call("weights.prepare", place=place, sizes={piece.name: piece.size for piece in pieces})
    todo = [(piece, _resume_at(piece, *arrived[piece.name])) for piece in pieces if piece.name in arrived]
    task, done, total = f"sending weights to {agent.name}", 0, sum(piece.size - offset for piece, offset in todo)
    with agent.pipeline(depth=4) as post:
        for piece, offset in todo:
            for chunk in piece.chunks(offset):
                last = offset + len(chunk) == piece.size
                post("weights.write", blob=chunk, place=[*place, piece.name], offset=offset, last=last)
                listener(Progress(task, done, total))
                offset, done = offset + len(chunk), done + len(chunk)
    if todo:
        listener(Progress(task, total, total))


def folder_on(host: str, identity: Identity, source: Source) -> str:
    return ("\\" if identity.family == "windows" else "/").join([identity.state, "models", *_place(host, source)])


def _resume_at(piece: Piece, length: int, digest: str) -> int:
    if length >= piece.size:
        return 0
    hashed = hashlib.sha256()
    for chunk in piece.chunks(0, length):
        hashed.update(chunk)
    return length if hashed.hexdigest() == digest else 0


def _place(host: str, source: Source) -> list[str]:
    """Within a host's store of models. It has the host's name in it, because hosts may share a home."""

    def folder(name: str) -> str:
        readable = re.sub(r"[^A-Za-z0-9_-]+", "-", re.split(r"[/\\]", name)[-1])[:40]
        return f"{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"

    return [folder(host), folder(source.name), source.version]

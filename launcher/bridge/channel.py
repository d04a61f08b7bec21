"""One group's use of the mesh. Every collective begins with all members telling each other what they have called."""

from __future__ import annotations

import ctypes
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .mesh import BridgeError, Mesh, Wait
from .streams import Buffer

_CHEAP_COPY = 2**14  # bytes


class Arrival(NamedTuple):
    detail: Any
    data: Buffer


class Channel:
    """Members are given by their rank in the group. Only the group's own thread uses a channel."""

    def __init__(self, mesh: Mesh, key: str, label: str, ranks: Sequence[int], timeout: float) -> None:
        self.mesh, self.key, self.ranks, self.timeout = mesh, key, list(ranks), timeout
        self.me, self.size = self.ranks.index(mesh.rank), len(ranks)
        self.call = ""  # the one under way
        self._label, self._count = label, 0
        self._others = [rank for rank in ranks if rank != mesh.rank]
        self._waited: tuple[float, float | None] = (0.0, None)  # in past calls, and when this one began

    def agree(
        self, call: str, data: torch.Tensor | None = None, detail: Any = None, timeout: float | None = None
    ) -> list[Arrival]:
        """Wait until every member has made this same call. Returns what each one sent along with it."""
        mesh, began = self.mesh, time.monotonic()
        if mesh.failure:
            raise BridgeError(mesh.failure)
        self._count += 1
        self.call = f"{call}, collective {self._count} of {self._label}"
        self._waited = (self._waited[0], began)
        text, payload = json.dumps([call, detail]), b"" if data is None else memory_of(data)
        for peer in self._others:
            mesh.send(peer, self.key, self.call, text, payload)
        arrivals = {mesh.rank: Arrival(detail, bytes(payload))}
        wait = Wait(self.key, self.call, timeout or self.timeout, ())
        for index, peer in enumerate(self._others):
            wait.peers = self._others[index:]
            frame = mesh.receive(peer, wait)
            theirs, their_detail = (call, detail) if frame.text == text else json.loads(frame.text)
            if theirs is None:
                left = f"{mesh.layout.name(peer)} destroyed its process group"
                raise mesh.fail(f"Connection closed by peer: {left} before {self.call}")
            if theirs != call:
                raise self.disagreement({mesh.rank: call, peer: theirs})
            arrivals[peer] = Arrival(their_detail, frame.data)
        self._waited = (self._waited[0] + time.monotonic() - began, None)
        return [arrivals[rank] for rank in self.ranks]

    def leave(self) -> None:
        """Announce that no call will follow, so that nobody waits for this process to exit."""
        if not self.mesh.failure:
            for peer in self._others:
                self.mesh.tell(peer, self.key, json.dumps([None, None]))

    def disagreement(self, calls: dict[int, str]) -> BridgeError:
        both = ", but ".join(f"{self.mesh.layout.name(rank)} called {call}" for rank, call in sorted(calls.items()))
        return self.mesh.fail(f"ranks disagree on collective {self._count} of {self._label}: {both}")

    def waited(self) -> float:
        """Count the seconds that this member has spent waiting for the others to arrive."""
        past, began = self._waited
        return past if began is None else past + time.monotonic() - began

    def send(self, member: int, chunk: torch.Tensor) -> None:
        self.mesh.send(self.ranks[member], self.key, self.call, data=memory_of(chunk))

    def receive(self, member: int, dtype: torch.dtype) -> torch.Tensor:
        peer = self.ranks[member]
        return tensor_of(self.mesh.receive(peer, Wait(self.key, self.call, self.timeout, (peer,))).data, dtype)


def memory_of(flat: torch.Tensor) -> memoryview:
    """View a contiguous CPU tensor's bytes, without numpy. The caller keeps the tensor alive."""
    if not flat.nbytes:
        return memoryview(b"")
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")


def tensor_of(data: Buffer, dtype: torch.dtype) -> torch.Tensor:
    """View a frame's data as a tensor, only to read it. torch warns of bytes, which cannot be written."""
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    if len(data) <= _CHEAP_COPY:
        return torch.frombuffer(bytearray(data), dtype=dtype)
    if not isinstance(data, bytes):
        return torch.frombuffer(data, dtype=dtype)
    view: Any = (ctypes.c_char * len(data)).from_address(_address_of(data))
    view.owner = data
    return torch.frombuffer(view, dtype=dtype)


def _address_of(data: bytes) -> int:
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0

"""send and recv. The sender offers a tensor, and sends it once a matching recv has accepted the offer."""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import threading
from collections.abc import Sequence
from typing import Callable, NamedTuple

import torch

from .channel import memory_of, tensor_of
from .collectives import describe
from .mesh import POLL, Mesh, Wait
from .streams import Frame
from .transfers import chunks


class Offer(NamedTuple):
    sender: int
    topic: str  # the group and the tag
    key: str  # of the frames that follow
    content: str


class _Receipt(NamedTuple):
    topic: str
    senders: Sequence[int]
    offer: queue.SimpleQueue[Offer]

    def takes(self, offer: Offer) -> bool:
        return offer.topic == self.topic and offer.sender in self.senders


class Messages:
    """`send` and `receive` take their place in the order of calls at once, and return the rest of the work."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._numbers, self._lock = mesh, itertools.count(), threading.Lock()
        self._offers: list[Offer] = []
        self._receipts: list[_Receipt] = []
        mesh.handlers["offer"] = self._on_offer

    def new_key(self) -> str:
        return f"message {self._mesh.rank}.{next(self._numbers)}"

    def send(self, key: str, flat: torch.Tensor, peer: int, topic: str, timeout: float) -> Callable[[], None]:
        mesh, call = self._mesh, f"send({describe(flat)}, to rank {peer})"
        mesh.send(peer, "offer", call, json.dumps([topic, key, describe(flat)]))

        def transfer() -> None:
            mesh.receive(peer, Wait(key, call, timeout, (peer,)))
            mesh.forget(peer, key)
            for chunk in chunks(flat):
                mesh.send(peer, key, call, data=memory_of(chunk))

        return transfer

    def receive(
        self, key: str, flat: torch.Tensor, senders: Sequence[int], topic: str, timeout: float
    ) -> Callable[[], int]:
        mesh, receipt = self._mesh, _Receipt(topic, senders, queue.SimpleQueue())
        call = f"recv({describe(flat)}, from {f'rank {senders[0]}' if len(senders) == 1 else 'any rank'})"
        with self._lock:
            if early := next(filter(receipt.takes, self._offers), None):
                self._offers.remove(early)
                receipt.offer.put(early)
            else:
                self._receipts.append(receipt)

        def transfer() -> int:
            offer = self._await_offer(receipt, Wait(key, call, timeout, senders))
            if offer.content != describe(flat):
                sent = f"{mesh.layout.name(offer.sender)} called send({offer.content}, to rank {mesh.rank})"
                raise mesh.fail(f"ranks disagree on a message: {sent}, but {mesh.layout.name(mesh.rank)} called {call}")
            mesh.send(offer.sender, offer.key, call)
            for chunk in chunks(flat):
                frame = mesh.receive(offer.sender, Wait(offer.key, call, timeout, (offer.sender,)))
                chunk.copy_(tensor_of(frame.data, chunk.dtype))
            mesh.forget(offer.sender, offer.key)
            return offer.sender

        return transfer

    def _await_offer(self, receipt: _Receipt, wait: Wait) -> Offer:
        mesh = self._mesh
        if len(receipt.senders) == 1:  # one that takes any sender waits for no rank in particular
            mesh.waits[wait.key] = wait
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    return receipt.offer.get(timeout=POLL)
                wait.peers = [peer for peer in receipt.senders if not mesh.has_left(peer)] or receipt.senders
                mesh.check(wait)
        finally:
            mesh.waits.pop(wait.key, None)

    def _on_offer(self, peer: int, frame: Frame) -> None:
        offer = Offer(peer, *json.loads(frame.text))
        with self._lock:
            if receipt := next((each for each in self._receipts if each.takes(offer)), None):
                self._receipts.remove(receipt)
                receipt.offer.put(offer)
            else:
                self._offers.append(offer)

"""torch's key-value store, kept by the relay's gate."""

from __future__ import annotations

import datetime
import socket
from collections.abc import Sequence
from typing import Any, Union

import torch.distributed as dist

from . import wire
from .layout import Layout
from .mesh import BridgeError
from .streams import dial_own_gate

MAX_REPLY = 2**30
Value = Union[str, bytes]


class Store(dist.Store):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        # A call that waits keeps its connection to itself. The first is also how ddpctl sees that a rank has joined.
        self._idle = [self._connect()]

    def set(self, key: str, value: Value) -> None:
        self._call("set", key, _text(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return _bytes(self._call("get", key))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", key, amount))

    def append(self, key: str, value: Value) -> None:
        self._call("append", key, _text(value))

    def compare_set(self, key: str, expected: Value, desired: Value) -> bytes:
        return _bytes(self._call("compare_set", key, _text(expected), _text(desired)))

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        for key, value in zip(keys, values):
            self.set(key, value)

    def delete_key(self, key: str) -> bool:
        return bool(self._call("delete", key))

    def num_keys(self) -> int:
        return int(self._call("count"))

    deleteKey, getNumKeys = delete_key, num_keys  # as torch's C++ calls them

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._call("wait", list(keys), 0))

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        seconds = (timeout or self.timeout).total_seconds()
        # In short waits, so that a gate that has fallen silent is noticed.
        left = seconds or float("inf")
        while not self._call("wait", list(keys), min(left, 1.0)):
            left -= 1.0
            if left <= 0:
                raise dist.DistStoreError(f"wait timeout after {seconds * 1000:.0f}ms, keys: {', '.join(keys)}")

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> Store:
        return self

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> socket.socket:
        layout = self._layout
        try:
            connection = dial_own_gate(layout, {"service": "store", "host": layout.relay, "attempt": layout.attempt})
        except OSError as error:
            raise self._lost(error) from None
        connection.settimeout(layout.peer_timeout + 1)
        return connection

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            wire.write(connection, {"method": method, "arguments": arguments})
            reply = wire.read(connection, MAX_REPLY)
        except OSError as error:
            connection.close()
            raise self._lost(error) from None
        self._idle.append(connection)
        if "error" in reply:
            raise dist.DistStoreError(reply["error"])
        return reply["value"]

    def _lost(self, error: OSError) -> BridgeError:
        return BridgeError(f"The connection to the C10d store has failed, on {self._layout.relay}: {error}")


def _text(value: Value) -> str:
    """Make bytes fit JSON, one character for each."""
    return (value.encode() if isinstance(value, str) else bytes(value)).decode("latin-1")


def _bytes(text: str) -> bytes:
    return text.encode("latin-1")

"""The contents of one attempt's store, which behaves as torch's TCPStore does."""

from __future__ import annotations

import socket
import threading
from typing import Any, Callable

from launcher.bridge import wire

MAX_CALL = 2**26


class Keys:
    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()
        self._methods: dict[str, Callable[..., Any]] = {
            "set": self._values.__setitem__,
            "get": self._values.__getitem__,
            "add": self._add,
            "append": lambda key, value: self._values.update({key: self._values.get(key, "") + value}),
            "compare_set": self._compare_set,
            "delete": lambda key: self._values.pop(key, None) is not None,
            "count": self._values.__len__,
            "wait": lambda keys, seconds: self._changed.wait_for(lambda: self._values.keys() >= set(keys), seconds),
        }

    def serve(self, connection: socket.socket) -> None:
        while True:
            call = wire.read(connection, MAX_CALL)
            with self._changed:
                try:
                    reply = {"value": self._methods[call["method"]](*call["arguments"])}
                except (KeyError, ValueError) as error:
                    reply = {"error": f"the store's {call['method']} failed: {error!r}"}
                self._changed.notify_all()
            wire.write(connection, reply)

    def _add(self, key: str, amount: int) -> str:
        self._values[key] = str(int(self._values.get(key, "0")) + amount)
        return self._values[key]

    def _compare_set(self, key: str, expected: str, desired: str) -> str:
        if self._values.get(key, "") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

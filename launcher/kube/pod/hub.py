"""The thread in pod 0 that starts and ends each attempt in all pods together.

Every pod, pod 0 too, connects anew for each attempt:

    pod: hello      hub: go, once all are there
    pod: failed     hub: halt, to all
    pod: ended      hub: the outcome, once all have ended or are lost

Messages carry no commands. The Job's uid in the hello keeps out pods of another run.
"""

from __future__ import annotations

import contextlib
import select
import socket
import time
from collections import deque
from typing import Any

from launcher.contract.records import to_data
from launcher.host.sockets import JsonLines, same_secret
from launcher.kube.pod.records import Outcome, Settings

Message = dict[str, Any]


class Link:
    """One end of a connection between a pod and the hub. A broken one reads as the message `gone`."""

    def __init__(self, connection: socket.socket, peer_timeout: float) -> None:
        connection.settimeout(10)
        # The kernel answers these probes, so only a lost node or network fails them, and never a busy pod.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, int(min(60, max(1, peer_timeout / 6))))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(peer_timeout, 86400) * 1000))
        self.socket = connection
        self._lines = JsonLines(connection)
        self._waiting: deque[Message] = deque()

    def send(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):  # the next read tells
            self._lines.send({"kind": kind, **fields})

    def read(self) -> list[Message]:
        try:
            return self._lines.receive()
        except (OSError, EOFError, ValueError):
            return [{"kind": "gone"}]

    def receive(self, patience: float) -> Message:
        """The next message, or an empty one."""
        if not self._waiting and _readable([self.socket], patience):
            self._waiting.extend(self.read())
        return self._waiting.popleft() if self._waiting else {}


def serve(server: socket.socket, settings: Settings, token: str) -> None:
    while True:
        members, attempt = _gather(server, settings, token)
        if absent := tuple(index for index in range(settings.nodes) if index not in members):
            outcome = Outcome("absent", absent)
        else:
            for link in members.values():
                link.send("go", attempt=attempt)
            outcome = _oversee(members)
        # Pod 0 last, because this thread ends with it.
        for _, link in sorted(members.items(), key=lambda member: -member[0]):
            link.send("outcome", outcome=to_data(outcome))
            link.socket.close()


def _gather(server: socket.socket, settings: Settings, token: str) -> tuple[dict[int, Link], int]:
    # A pod that runs and cannot get through knows more about why, so it is to give up first.
    deadline = time.monotonic() + settings.start_timeout + min(30.0, settings.start_timeout / 2)
    links: dict[socket.socket, Link] = {}
    members: dict[int, Link] = {}
    attempt = 0
    while len(members) < settings.nodes and time.monotonic() < deadline:
        for ready in _readable([server, *links], 0.5):
            if ready is server:
                with contextlib.suppress(OSError):
                    link = Link(server.accept()[0], settings.peer_timeout)
                    links[link.socket] = link
                continue
            for message in links[ready].read()[:1]:
                if same_secret(message.get("token"), token):
                    members[message["index"]] = links[ready]
                    # A pod that Kubernetes has replaced, this one perhaps, counts from 0 again.
                    attempt = max(attempt, message["attempt"])
                else:
                    members = {index: link for index, link in members.items() if link.socket is not ready}
                    links.pop(ready).socket.close()
    for link in set(links.values()) - set(members.values()):
        link.socket.close()
    return members, attempt


def _oversee(members: dict[int, Link]) -> Outcome:
    indexes = {link.socket: index for index, link in members.items()}
    running = set(members)
    failed: list[int] = []
    lost: list[int] = []
    while running:
        for ready in _readable(list(indexes), 60):
            index = indexes[ready]
            for message in members[index].read():
                if message["kind"] != "ended" and not (failed or lost):
                    for link in members.values():
                        link.send("halt")
                if message["kind"] == "failed":
                    failed.append(index)
                    continue
                running.discard(index)
                if message["kind"] == "gone":
                    lost.append(index)
                    del indexes[ready]
    return Outcome("lost", tuple(lost)) if lost else Outcome("failed" if failed else "succeeded", tuple(failed[:1]))


def _readable(sockets: list[socket.socket], patience: float) -> list[socket.socket]:
    poll = select.poll()  # select() stops at 1024 descriptors
    for item in sockets:
        poll.register(item, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(patience * 1000)}
    return [item for item in sockets if item.fileno() in ready]

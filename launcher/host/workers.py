"""Ranks under torchrun.

torchrun starts a stand-in (`standin.py`) for each worker. The stand-in asks the supervisor to start the real rank,
and lives as long as it does. So ranks are the supervisor's children in every mode, and are logged and judged alike.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from launcher.contract.plan import Plan
from launcher.host.attempt import Attempt
from launcher.host.child import Child
from launcher.host.sockets import JsonLines, listen, same_secret

_ALWAYS = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE")
_STORE = ("MASTER_ADDR", "MASTER_PORT")
_ELASTIC = (
    *("RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
)


class WorkerDoor:
    def __init__(self, plan: Plan) -> None:
        self._elastic = plan.run.policy.min_hosts is not None
        self._workers = [process for process in plan.host.processes if process.role == "worker"]
        self._server = listen("127.0.0.1", 0)
        self._token = os.urandom(16).hex()
        self._started: set[int] = set()
        self._lock = threading.Lock()
        self.env = {"DDPCTL_WORKER_DOOR": f"{self._server.getsockname()[1]}:{self._token}"}

    def open(self, attempt: Attempt) -> None:
        threading.Thread(target=self._accept, args=(attempt,), daemon=True).start()

    def _accept(self, attempt: Attempt) -> None:
        self._server.settimeout(1)
        with self._server:
            while attempt.phase != "gone":
                with contextlib.suppress(OSError):
                    connection, _ = self._server.accept()
                    threading.Thread(target=self._serve, args=(connection, attempt), daemon=True).start()

    def _serve(self, connection: socket.socket, attempt: Attempt) -> None:
        lines = JsonLines(connection)
        with connection, contextlib.suppress(OSError, EOFError, ValueError, KeyError, IndexError):
            connection.settimeout(10)
            request = lines.receive_one()
            if same_secret(request.get("token"), self._token) and (child := self._spawn(attempt, request["env"])):
                self._accompany(connection, attempt, child)
                assert child.exited
                lines.send({"code": child.exited.code})

    def _spawn(self, attempt: Attempt, given: dict[str, str]) -> Child | None:
        # A fixed-size job keeps the hosts file's rank order, which torchrun's rendezvous would not.
        names = [*_ALWAYS, *(_ELASTIC if self._elastic else ())]
        if self._elastic or given.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            names += _STORE
            attempt.master_port = int(given["MASTER_PORT"])
        overlay = {name: str(given[name]) for name in names if name in given}
        overlay["RANK"] = str(int(overlay.get("RANK", self._workers[int(given["LOCAL_RANK"])].source)))
        with self._lock:
            local_rank = int(given["LOCAL_RANK"])
            if local_rank in self._started:
                self._started.clear()
                attempt.generation += 1
            self._started.add(local_rank)
            return attempt.spawn(self._workers[local_rank], overlay)

    def _accompany(self, connection: socket.socket, attempt: Attempt, child: Child) -> None:
        """Wait for the rank, and end it if torchrun ends its stand-in."""
        connection.setblocking(False)
        while not child.finished.wait(0.1):
            try:
                connection.recv(1)
            except BlockingIOError:
                continue
            except OSError:
                pass
            attempt.end_one(child)
            child.finished.wait()
        if self._elastic:
            attempt.end_one(child)  # its descendants must not meet the next generation

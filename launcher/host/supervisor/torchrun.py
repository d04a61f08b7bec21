"""Ranks under torchrun.

torchrun starts a stand-in (`programs/standin.py`) for each worker. The stand-in asks the supervisor to start the real
rank, and lives as long as it does. So ranks are the supervisor's children in every mode, and are logged and judged
in one way.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from launcher.contract.history import Exited
from launcher.contract.plan import Plan
from launcher.contract.victims import is_victim
from launcher.host.net.sockets import JsonLines, listen, same_secret
from launcher.host.supervisor.attempt import Attempt
from launcher.host.supervisor.child import Child

TICK = 0.1
NOTICE = 2.0  # torchrun looks for waiting hosts once a second

_ALWAYS = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_ERROR_FILE")
_STORE = ("MASTER_ADDR", "MASTER_PORT")
_GROUP = (
    *("RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
)


class SpawnServer:
    """Takes the stand-ins' requests on loopback, for one attempt."""

    def __init__(self, plan: Plan) -> None:
        self.hosts_left = 0  # in an elastic run, as the hub counts them
        self._elastic = plan.run.policy.min_hosts is not None
        self._workers = [process for process in plan.host.processes if process.role == "worker"]
        self._server = listen("127.0.0.1", 0)
        self._token = os.urandom(16).hex()
        self._started: set[int] = set()
        self._group: list[str | None] = []
        self._lock = threading.Lock()
        self.env = {"DDPCTL_SPAWN_SERVER": f"{self._server.getsockname()[1]}:{self._token}"}

    @property
    def used(self) -> bool:
        return bool(self._group)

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
                exited = self._wait_for(connection, attempt, child, int(request["env"]["GROUP_WORLD_SIZE"]))
                # A rank that saves and exits with 0 on our SIGTERM has not finished its work.
                code = exited.code or (1 if exited.ended_by_us else 0)
                if code and not self._elastic:
                    # The hub ends the attempt, as in a direct launch. torchrun would only add a report of its own.
                    _hung_up(connection, None)
                elif code and is_victim(exited.stderr[-2000:]):
                    # If a peer went to let a newcomer in, torchrun is about to follow, and that costs no restart.
                    _hung_up(connection, NOTICE)
                lines.send({"code": code})

    def _spawn(self, attempt: Attempt, given: dict[str, str]) -> Child | None:
        # A fixed-size job keeps the hosts file's rank order, which torchrun's rendezvous would not.
        names = [*_ALWAYS, *(_GROUP if self._elastic else ())]
        if self._elastic or given.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            names += _STORE
            attempt.master_port = int(given["MASTER_PORT"])
        overlay = {name: str(given[name]) for name in names if name in given}
        local_rank = int(given["LOCAL_RANK"])
        overlay["RANK"] = str(int(overlay.get("RANK", self._workers[local_rank].source)))
        group = [given.get(name) for name in (*_STORE, "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")]
        with self._lock:
            # torchrun may end a group before each of its stand-ins has come here.
            if local_rank in self._started or (self._started and group != self._group):
                self._started.clear()
                attempt.generation += 1
            self._group = group
            self._started.add(local_rank)
            return attempt.spawn(self._workers[local_rank], overlay)

    def _wait_for(self, connection: socket.socket, attempt: Attempt, child: Child, group_size: int) -> Exited:
        while not child.finished.wait(TICK):
            # torchrun does not act on a host that falls silent, and ranks would wait for it until they time out.
            if _hung_up(connection, 0) or 0 < self.hosts_left < group_size:
                attempt.end_one(child)
                child.finished.wait()
        assert child.exited
        if self._elastic and (child.exited.code or child.exited.ended_by_us):
            attempt.end_one(child)  # its descendants must not meet the next group
        return child.exited


def _hung_up(connection: socket.socket, timeout: float | None) -> bool:
    """Whether the stand-in has hung up, which it does when torchrun tells it to end."""
    connection.settimeout(timeout)
    try:
        connection.recv(1)
    except (BlockingIOError, socket.timeout):
        return False
    except OSError:
        pass
    return True

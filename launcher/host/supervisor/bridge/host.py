"""A supervisor's part in a bridged run: it keeps the gate, and tells its ranks how to use it."""

from __future__ import annotations

import contextlib
import os
import socket

from launcher.bridge.layout import VARIABLE, Layout
from launcher.contract.bridge import CERTIFICATE_FILE, NOTES_FILE
from launcher.contract.plan import Plan
from launcher.host.runs.rundir import RunDir
from launcher.host.supervisor.bridge.gate import Gate


class HostBridge:
    def __init__(self, run: RunDir, plan: Plan) -> None:
        assert plan.run.bridge
        self._run, self._plan, self._bridge = run, plan, plan.run.bridge
        self.services = {"hub": plan.run.hub.port} if plan.host.name == plan.run.hub_host else {}
        self.gate = Gate(plan.host.name, self._bridge.gates, run.file(CERTIFICATE_FILE), self.services)

    def connect_to_hub(self, address: str, port: int, timeout: float) -> socket.socket:
        """Stands in for a direct dial. The hub's address is on its own host's loopback."""
        return self.gate.connect(self._plan.run.hub_host, "hub", timeout)

    def connect_to_sharer(self, host: str, port: int, timeout: float) -> socket.socket:
        return self.gate.connect(host, "share", timeout)

    def begin(self, attempt: int) -> dict[str, str]:
        """Clear what earlier attempts left. Returns the variables for this one's ranks."""
        run = self._plan.run
        self.gate.forget_before(attempt)
        with contextlib.suppress(OSError):
            os.remove(self._run.file(NOTES_FILE))
        layout = Layout(
            hosts=[host for host, procs in run.procs.items() for _ in range(procs)],
            gates={host: (gate.address, gate.port) for host, gate in self._bridge.gates.items()},
            islands=[list(island) for island in self._bridge.islands],
            host=self._plan.host.name,
            local_port=self.gate.local_port,
            token=self.gate.token,
            certificate=self._run.file(CERTIFICATE_FILE),
            attempt=attempt,
            peer_timeout=run.policy.peer_timeout,
            notes=self._run.file(NOTES_FILE),
        )
        return {VARIABLE: layout.dump()}

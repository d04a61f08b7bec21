"""The verbs that SSH hosts and Kubernetes have in common."""

from collections.abc import Iterator
from typing import Any, Protocol

from launcher.contract.events import Lines
from launcher.contract.status import Checkup, RunStatus, Stopped


class Backend(Protocol):
    """Made from a `Config` and a `Listener`. Every verb raises `DdpctlError` for what the user can mend."""

    def plan(self) -> dict[str, Any]:
        """What `launch` would do, as JSON data without secrets."""

    def launch(self, *, replace: bool = False, force: bool = False, sync: bool = True) -> None:
        """Start the job, or leave nothing behind."""

    def watch(self, *, until_up: bool = False) -> RunStatus:
        """Give the listener the launched job's lines until it ends, or only until it is up."""

    def status(self, run: str | None = None) -> RunStatus: ...

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | None = None,
    ) -> Iterator[Lines]:
        """`tail` counts lines per rank."""

    def stop(self) -> Stopped: ...

    def test(self) -> Checkup: ...

    def doctor(self) -> Checkup: ...

    def close(self) -> None:
        """Let go of connections. The job lives on."""

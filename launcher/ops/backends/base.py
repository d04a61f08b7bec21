"""The verbs that SSH hosts and Kubernetes have in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

from launcher.contract.events import Lines
from launcher.contract.status import Checkup, RunStatus, Stopped
from launcher.ops.context import Context

if TYPE_CHECKING:
    from launcher.plan.queue import Wish


class Run(Protocol):
    """A job that this controller has launched."""

    def watch(self, *, until_up: bool = False) -> RunStatus:
        """Give the listener the job's lines until it ends, or only until it is up."""

    def stop(self) -> None:
        """End this run, and give the listener the lines that its ranks write as they end."""


class Backend(Protocol):
    """Made from a `Config` and a `Listener`. Every verb raises `DdpctlError` for what the user can mend."""

    def connect(self) -> None:
        """Begin to connect in the background, if there are connections to keep."""

    def plan(self) -> dict[str, Any]:
        """What `launch` would do, as JSON data without secrets."""

    def launch(
        self, *, replace: bool = False, force: bool = False, sync: bool = True, wish: "Wish | None" = None
    ) -> Run:
        """Start the job, or leave nothing behind."""

    def context(self, verb: str) -> Context:
        """The hosts and their agents, for a verb that is the same everywhere. Raises if `verb` does not apply."""

    def wait(self) -> RunStatus:
        """Wait for the latest run to end."""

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

"""The verbs, over SSH and local hosts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.config.model import Config
from launcher.contract.events import Lines, Listener
from launcher.contract.status import Checkup, RunStatus, Stopped
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.channel import Prompter
from launcher.remote.fleet import Fleet

if TYPE_CHECKING:
    from launcher.ops.logs import Reader


class SshBackend:
    """Each verb imports its own code, so that a quick one does not pay for the others."""

    def __init__(self, config: Config, listener: Listener, prompter: Prompter | None) -> None:
        self.context = Context(config, Fleet(config.hosts, prompter), listener)
        self._reader: Reader | None = None
        self._watching = False

    def plan(self) -> dict[str, Any]:
        from launcher.ops.plan import plan
        from launcher.ops.workload import workload_for

        return plan(self.context, workload_for(self.context.config))

    def launch(self, *, replace: bool = False, force: bool = False, sync: bool = True) -> None:
        self.context.fleet.connect_early(roles.members(self.context.config))
        from launcher.ops.launch import Options, launch
        from launcher.ops.logs import Reader
        from launcher.ops.workload import workload_for

        run = launch(self.context, workload_for(self.context.config), Options(replace, force, sync))
        self._reader = Reader(self.context, run.run, roles.members(self.context.config))

    def watch(self, *, until_up: bool = False) -> RunStatus:
        from launcher.ops.watch import watch

        assert self._reader, "watch follows launch"
        self._watching = True
        status = watch(self._reader, until_up=until_up)
        self._watching = False
        return status

    def status(self, run: str | None = None) -> RunStatus:
        from launcher.ops.status import status

        return status(self.context, run)

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | None = None,
    ) -> Iterator[Lines]:
        from launcher.ops.logs import logs

        return logs(self.context, follow=follow, rank=rank, host=host, tail=tail, run=run)

    def stop(self) -> Stopped:
        from launcher.ops.stop import stop

        interrupted, self._watching = self._reader if self._watching else None, False
        stopped = stop(self.context, run=interrupted.run if interrupted else None)
        # What the ranks said as they ended, such as where they saved a checkpoint.
        for lines in interrupted.backlog() if interrupted else ():
            self.context.listener(lines)
        return stopped

    def test(self) -> Checkup:
        if self.context.config.api:
            from launcher.ops.apiaccess import check_running_api

            return check_running_api(self.context)
        from launcher.ops.collective import check_collective

        return check_collective(self.context)

    def doctor(self) -> Checkup:
        from launcher.ops.doctor import doctor

        return doctor(self.context)

    def close(self) -> None:
        self.context.fleet.close()

"""The verbs, over SSH and local hosts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.config.model import Config
from launcher.contract.events import Lines, Listener
from launcher.contract.prompter import Prompter
from launcher.contract.status import Checkup, RunStatus, Stopped
from launcher.ops.context import Context, known_secrets
from launcher.plan import roles
from launcher.remote.fleet import Fleet

if TYPE_CHECKING:
    from launcher.ops.runs.logs import Reader
    from launcher.plan.queue import Wish


class SshRun:
    def __init__(self, reader: "Reader") -> None:
        self._reader = reader

    def watch(self, *, until_up: bool = False) -> RunStatus:
        from launcher.ops.launch.returns import Returns
        from launcher.ops.runs.watch import watch
        from launcher.ops.workloads import workload_for

        returns = Returns(self._reader, workload_for(self._reader.context.config))
        return watch(self._reader, until_up=until_up, returns=returns)

    def stop(self) -> None:
        from launcher.ops.runs.stop import stop

        context = self._reader.context
        stop(context, run=self._reader.run)
        # What the ranks said as they ended, such as where they saved a checkpoint.
        for lines in self._reader.backlog():
            context.listener(lines)


class SshBackend:
    """Each verb imports its own code, so that a quick one does not pay for the others."""

    def __init__(self, config: Config, listener: Listener, prompter: Prompter | None) -> None:
        self._context = Context(config, Fleet(config.hosts, prompter, known_secrets(config.job)), listener)

    def context(self, verb: str) -> Context:
        return self._context

    def connect(self) -> None:
        self._context.fleet.connect_early(roles.members(self._context.config))

    def plan(self) -> dict[str, Any]:
        from launcher.ops.launch.dry_run import plan
        from launcher.ops.workloads import workload_for

        return plan(self._context, workload_for(self._context.config))

    def launch(
        self, *, replace: bool = False, force: bool = False, sync: bool = True, wish: "Wish | None" = None
    ) -> SshRun:
        self.connect()
        from launcher.ops.launch.start import Options, launch
        from launcher.ops.runs.logs import Reader
        from launcher.ops.workloads import workload_for

        run = launch(self._context, workload_for(self._context.config), Options(replace, force, sync, wish))
        hosts = [host for host in roles.members(self._context.config) if host.name in run.procs]
        return SshRun(Reader(self._context, run.run, hosts))

    def wait(self) -> RunStatus:
        from launcher.ops.runs.wait import attach

        return SshRun(attach(self._context)).watch()

    def status(self, run: str | None = None) -> RunStatus:
        from launcher.ops.runs.status import status

        return status(self._context, run)

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | None = None,
    ) -> Iterator[Lines]:
        from launcher.ops.runs.logs import logs

        return logs(self._context, follow=follow, rank=rank, host=host, tail=tail, run=run)

    def stop(self) -> Stopped:
        from launcher.ops.runs.stop import stop

        return stop(self._context)

    def test(self) -> Checkup:
        from launcher.ops.api.access import check_running_api, has_api

        if has_api(self._context):
            return check_running_api(self._context)
        from launcher.ops.doctor.collective import check_collective

        return check_collective(self._context)

    def doctor(self) -> Checkup:
        from launcher.ops.doctor.doctor import doctor

        return doctor(self._context)

    def close(self) -> None:
        self._context.fleet.close()

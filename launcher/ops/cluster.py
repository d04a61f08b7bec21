"""The Python API. The command line is a thin layer over it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from launcher.config.load import load
from launcher.config.model import Config, Overrides
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.events import Lines, Listener, Note, ignore
from launcher.contract.status import Checkup, RunStatus, StackGroup, Stopped
from launcher.ops.backend import Backend
from launcher.plan import roles
from launcher.remote.channel import Prompter

if TYPE_CHECKING:
    from launcher.ops.context import Context


class Cluster:
    """The hosts of one job. Problems are raised as `DdpctlError`; a job that fails is a result, not an error.

    `config` is a hosts file: by default the nearest `hosts.toml`, which `hosts` makes optional. The other settings
    are those of the command line. `on_event` gets the job's lines and ddpctl's notes, possibly from other threads.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Config | None = None,
        *,
        hosts: Sequence[str] = (),
        script: str | None = None,
        args: Sequence[str] | None = None,
        python: str | None = None,
        procs: int | None = None,
        nodes: int | None = None,
        name: str | None = None,
        on_event: Listener = ignore,
        prompter: Prompter | None = None,
    ) -> None:
        if not isinstance(config, Config):
            listed = (hosts,) if isinstance(hosts, str) else tuple(hosts)
            words = None if args is None else tuple(map(str, args))
            overrides = Overrides(listed, python, procs, nodes, script, words, name)
            config = load(None if config is None else Path(config), overrides)
        self.config = config
        self._listener, self._python = on_event, python
        self._backend = _backend_for(config, on_event, prompter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the connections. A job lives on."""
        self._backend.close()

    def run(self, *, replace: bool = False, force: bool = False, sync: bool = True) -> RunStatus:
        """Launch the job and wait for its end. KeyboardInterrupt stops it everywhere, and is raised again."""
        self._backend.launch(replace=replace, force=force, sync=sync)
        return self._watch(until_up=False)

    def start(self, *, replace: bool = False, force: bool = False, sync: bool = True) -> RunStatus:
        """Launch the job and wait until it is up, or has ended."""
        self._backend.launch(replace=replace, force=force, sync=sync)
        return self._watch(until_up=True)

    def status(self, run: str | int | None = None) -> RunStatus:
        """The latest run, or the one with this number or name."""
        return self._backend.status(None if run is None else str(run))

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | int | None = None,
    ) -> Iterator[Lines]:
        """Blocks of whole lines. `tail` counts lines per rank, and `follow` goes on until the run ends."""
        return self._backend.logs(follow=follow, rank=rank, host=host, tail=tail, run=None if run is None else str(run))

    def stop(self) -> Stopped:
        return self._backend.stop()

    def plan(self) -> dict[str, Any]:
        """What `start` would do, as `ddpctl plan --json` prints it."""
        return self._backend.plan()

    def test(self) -> Checkup:
        return self._backend.test()

    def doctor(self) -> Checkup:
        return self._backend.doctor()

    def runs(self) -> list[RunStatus]:
        """Those that the hosts still keep, oldest first."""
        from launcher.ops.status import runs

        return runs(ssh_context(self, "runs"))

    def stacks(self) -> list[StackGroup]:
        """Where the ranks stand, the odd one out first."""
        from launcher.ops.stacks import stacks

        return stacks(ssh_context(self, "stacks"))

    def join(self, host: str, *, sync: bool = True) -> RunStatus:
        """Bring a lost host, or a new one, into the running elastic job, and wait until its ranks are up."""
        from launcher.ops.join import join

        return join(ssh_context(self, "join"), host, python=self._python, sync=sync)

    def _watch(self, *, until_up: bool) -> RunStatus:
        try:
            return self._backend.watch(until_up=until_up)
        except KeyboardInterrupt:
            self._listener(Note(f"stopping {self.config.job.name} on every host"))
            self._backend.stop()
            raise


def connect_early(cluster: Cluster) -> None:
    """For a caller with slow imports still to do."""
    if not cluster.config.kubernetes:
        ssh_context(cluster, "connect").fleet.connect_early(roles.members(cluster.config))


def ssh_context(cluster: Cluster, verb: str) -> "Context":
    """For the verbs that Kubernetes does not have."""
    from launcher.ops.ssh import SshBackend

    if not isinstance(cluster._backend, SshBackend):
        raise ConfigError(Finding(f"`{verb}` works on SSH hosts, not with [kubernetes]", "use kubectl for this"))
    return cluster._backend.context


def _backend_for(config: Config, listener: Listener, prompter: Prompter | None) -> Backend:
    if config.kubernetes:
        from launcher.ops.kubernetes import KubeBackend

        return KubeBackend(config, listener)
    from launcher.ops.ssh import SshBackend

    return SshBackend(config, listener, prompter)

"""The Python API. The command line is a thin layer over it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from launcher.config.load import load
from launcher.config.model import Config, Overrides
from launcher.contract.errors import ConfigError, Finding
from launcher.contract.events import Lines, Listener, Note, ignore
from launcher.contract.prompter import Prompter
from launcher.contract.results import Executed, Forwarded, HostsFile, Pulled, Pushed, RunRecord
from launcher.contract.status import Checkup, RunStatus, StackGroup, Stopped
from launcher.contract.top import Top
from launcher.ops.backends.base import Backend, Run

if TYPE_CHECKING:
    from launcher.ops.api.chat import Chat
    from launcher.ops.runs.debugger import Debugger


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
        script: str | os.PathLike[str] | None = None,
        module: str | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        devices: str | Sequence[int] | None = None,
        python: str | os.PathLike[str] | None = None,
        procs: int | None = None,
        nodes: int | None = None,
        name: str | None = None,
        share: Sequence[str] = (),
        on_event: Listener = ignore,
        prompter: Prompter | None = None,
    ) -> None:
        python = None if python is None else os.fspath(python)
        if not isinstance(config, Config):
            overrides = Overrides(
                hosts=_listed(hosts),
                python=python,
                procs=procs,
                nodes=nodes,
                script=None if script is None else os.fspath(script),
                args=None if args is None else _words(args),
                name=name,
                module=module,
                env=dict(env) if env else None,
                devices=list(devices) if isinstance(devices, tuple | range) else devices,
                share=_listed(share),
            )
            config = load(None if config is None else Path(config), overrides)
        self.config = config
        self._listener, self._prompter, self._python = on_event, prompter, python
        self._backend = _backend_for(config, on_event, prompter)

    @classmethod
    def init(
        cls,
        hosts: Sequence[str] = (),
        *,
        hostfile: str | os.PathLike[str] | None = None,
        path: str | os.PathLike[str] | None = None,
        python: str | None = None,
        name: str | None = None,
        check: bool = True,
        on_event: Listener = ignore,
        prompter: Prompter | None = None,
    ) -> HostsFile:
        """Survey `hosts`, or those in `hostfile`, and write a hosts file at `path`. It never replaces a file."""
        from launcher.ops.setup.init import Request, init

        request = Request(hosts=_listed(hosts), hostfile=hostfile, path=path, python=python, name=name, check=check)
        return init(request, on_event, prompter)

    @classmethod
    def demo(
        cls,
        hosts: Sequence[str] = (),
        *,
        python: str | None = None,
        on_event: Listener = ignore,
        prompter: Prompter | None = None,
    ) -> RunStatus:
        """Train the bundled model on `hosts`, by default two local ones, and wait for the end."""
        from launcher.ops.setup.demo import demo_config

        with cls(demo_config(_listed(hosts), python), on_event=on_event, prompter=prompter) as cluster:
            return cluster.run(replace=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self) -> None:
        """Begin to connect in the background, for a caller that has other work to do before its first verb."""
        self._backend.connect()

    def close(self) -> None:
        """Close the connections. A job keeps running."""
        self._backend.close()

    def run(
        self,
        *,
        replace: bool = False,
        force: bool = False,
        sync: bool = True,
        gpus: int | None = None,
        wait: bool = False,
    ) -> RunStatus:
        """Launch the job and wait for its end. KeyboardInterrupt stops it everywhere, and is raised again.

        With `gpus` it takes that many free GPUs. With `wait` it is queued until they are free.
        """
        return self._watch(self._launch(replace, force, sync, gpus, wait), until_up=False)

    def start(
        self,
        *,
        replace: bool = False,
        force: bool = False,
        sync: bool = True,
        gpus: int | None = None,
        wait: bool = False,
    ) -> RunStatus:
        """Launch the job and wait until it is up, is queued, or has ended."""
        return self._watch(self._launch(replace, force, sync, gpus, wait), until_up=True)

    def serve(self, model: str | os.PathLike[str], *, port: int | None = None, replace: bool = False) -> RunStatus:
        """Serve `model`, a hub name or a path, in place of the job's program, and wait until it answers or has ended.

        A server of another model is replaced once this one is on the hosts. Any other live run needs `replace`.
        """
        from launcher.config.serving import with_model

        config = with_model(self.config, os.fspath(model), port)
        with Cluster(config, on_event=self._listener, prompter=self._prompter) as server:
            return server.start(replace=replace or server._serves_another_model())

    def sweep(
        self, values: Mapping[str, Sequence[object]], *, gpus: int = 1, replace: bool = False, sync: bool = True
    ) -> RunStatus:
        """Queue a trial for each combination of `values`, with each {NAME} in the arguments replaced, and return."""
        from launcher.plan.queue import Wish

        self._backend.context("sweep")
        sweep = {name: (each,) if isinstance(each, str) else tuple(map(str, each)) for name, each in values.items()}
        self._backend.launch(replace=replace, sync=sync, wish=Wish(gpus, True, sweep))
        return self.status()

    def jobs(self) -> list[RunStatus]:
        """Describe the latest run of each of this user's jobs on the hosts: live and queued ones first."""
        from launcher.ops.queue.jobs import jobs

        return jobs(self._backend.context("jobs"))

    def top(self) -> Top:
        """Read each host's CPU, memory and GPUs, who holds each GPU, and the queue."""
        from launcher.ops.queue.top import top

        return top(self._backend.context("top"))

    def watch_top(self, every: float = 1.0) -> Iterator[Top]:
        """Yield `top` again and again, without waiting for hosts that are down. Call no other verb meanwhile."""
        from launcher.ops.queue.top import watch_top

        return watch_top(self._backend.context("top"), every)

    def record(self, run: str | int | None = None) -> RunRecord:
        """Fetch a run's command, commit, uncommitted diff and package versions."""
        from launcher.ops.runs.record import record

        return record(self._backend.context("status --record"), None if run is None else str(run))

    def attach(self, rank: int | None = None, *, trial: int | None = None) -> AbstractContextManager["Debugger"]:
        """Open pdb on a rank that waits in `breakpoint()`, in a `with` block. Call no other verb inside it."""
        from launcher.ops.runs.debugger import attach

        return attach(self._backend.context("attach"), rank, trial)

    def wait(self) -> RunStatus:
        """Wait for the latest run to end, and bring back hosts that return. KeyboardInterrupt leaves the job alone."""
        return self._backend.wait()

    def status(self, run: str | int | None = None) -> RunStatus:
        """Describe the latest run, or the one with this number or name."""
        return self._backend.status(None if run is None else str(run))

    def logs(
        self,
        *,
        follow: bool = False,
        rank: int | None = None,
        host: str | None = None,
        tail: int | None = None,
        run: str | int | None = None,
        grep: str | None = None,
        since: str | float | None = None,
        trial: int | None = None,
    ) -> Iterator[Lines]:
        """Read blocks of whole lines. `tail` counts lines per rank, and `follow` goes on until the run ends.

        `grep` is a regular expression. `since` is an age such as "10m", an ISO time, or a Unix time as a number.
        """
        from launcher.ops.runs.filters import check_trial, select

        name = None if run is None else str(run)
        if trial is not None:
            check_trial(trial, self.status(run))
        return select(self._backend.logs(follow=follow, rank=rank, host=host, tail=tail, run=name), grep, since, trial)

    def stop(self) -> Stopped:
        return self._backend.stop()

    def plan(self) -> dict[str, Any]:
        """Describe what `start` would do, as `ddpctl plan --json` prints it."""
        return self._backend.plan()

    def test(self) -> Checkup:
        return self._backend.test()

    def doctor(self) -> Checkup:
        return self._backend.doctor()

    def runs(self) -> list[RunStatus]:
        """List the runs that the hosts still keep, oldest first."""
        from launcher.ops.runs.status import runs

        return runs(self._backend.context("runs"))

    def stacks(self) -> list[StackGroup]:
        """Fetch the ranks' stacks, grouped where they are equal, the odd one out first."""
        from launcher.ops.runs.stacks import stacks

        return stacks(self._backend.context("stacks"))

    def join(self, host: str, *, sync: bool = True) -> RunStatus:
        """Bring a lost host, or a new one, into the running elastic job, and wait until its ranks are up."""
        from launcher.ops.launch.join import join

        return join(self._backend.context("join"), host, python=self._python, sync=sync)

    def exec(self, argv: Sequence[str]) -> Executed:
        """Run a command on all hosts that have ranks, in the job's workdir and environment. No shell reads it."""
        from launcher.ops.hosts.execute import execute

        return execute(self._backend.context("exec"), argv if isinstance(argv, str) else [str(word) for word in argv])

    def push(self, path: str | os.PathLike[str], *, to: str | None = None) -> list[Pushed]:
        """Copy a file or folder into the folder `to` on every host that has ranks, by default into the workdir."""
        from launcher.ops.hosts.push import push

        return push(self._backend.context("push"), Path(path), None if to is None else str(to))

    def pull(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        to: str | os.PathLike[str] | None = None,
        run: str | int | None = None,
    ) -> list[Pulled]:
        """Fetch a file or folder from every host that has it, into a folder for each host under `to`.

        With no `path`, fetch the DDPCTL_OUT of `run`, by default the latest.
        """
        from launcher.ops.hosts.pull import pull

        return pull(self._backend.context("pull"), self._to_pull(path, run), Path(to) if to else None)

    def watch_pull(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        to: str | os.PathLike[str] | None = None,
        every: float = 2.0,
    ) -> Iterator[list[Pulled]]:
        """Pull until the latest run has ended. Yields each round that fetched something, and the last."""
        from launcher.ops.hosts.watch_pull import watch_pull

        return watch_pull(self._backend.context("pull"), self._to_pull(path, None), Path(to) if to else None, every)

    def chat(
        self, *, system: str | None = None, temperature: float | None = None, max_tokens: int | None = None
    ) -> AbstractContextManager["Chat"]:
        """Talk to the running model, in a `with` block. Call no other verb inside it."""
        from launcher.ops.api.access import open_chat

        return open_chat(self._backend.context("chat"), system, temperature, max_tokens)

    def forward(self, port: int | None = None, *, remote: str | int | None = None) -> AbstractContextManager[Forwarded]:
        """Bring the job's API, or `remote` as "[HOST:]PORT", to `port` on this machine's loopback, in a `with` block.

        Call no other verb inside it.
        """
        from launcher.ops.api.access import forward_api
        from launcher.ops.api.forward import forward_port

        if remote is not None:
            return forward_port(self._backend.context("forward"), str(remote), port)
        return forward_api(self._backend.context("forward"), port)

    def _serves_another_model(self) -> bool:
        from launcher.ops.api.access import served_model

        assert self.config.serve
        live = None if self.config.kubernetes else served_model(self._backend.context("serve"))
        return live not in (None, self.config.serve.model)

    def _to_pull(self, path: str | os.PathLike[str] | None, run: str | int | None) -> str:
        from launcher.ops.runs.record import path_to_pull

        given = None if path is None else os.fspath(path)
        return path_to_pull(self._backend.context("pull"), given, None if run is None else str(run))

    def _launch(self, replace: bool, force: bool, sync: bool, gpus: int | None, wait: bool) -> Run:
        if gpus is None and not wait:
            return self._backend.launch(replace=replace, force=force, sync=sync)
        from launcher.plan.queue import Wish

        return self._backend.launch(replace=replace, force=force, sync=sync, wish=Wish(gpus, wait))

    def _watch(self, run: Run, *, until_up: bool) -> RunStatus:
        try:
            return run.watch(until_up=until_up)
        except KeyboardInterrupt:
            self._listener(Note(f"stopping {self.config.job.name} on every host"))
            run.stop()
            raise


def _listed(hosts: Sequence[str]) -> tuple[str, ...]:
    listed = (hosts,) if isinstance(hosts, str) else tuple(hosts)
    if not listed and hosts != ():  # as after a filter that kept none
        raise ConfigError(Finding("hosts is empty", "name a host, or leave hosts out to use all of the file's"))
    return listed


def _words(args: Sequence[str]) -> tuple[str, ...]:
    if isinstance(args, str | bytes | Mapping):
        raise ConfigError(Finding("args must be a list of words, since no shell splits it", 'write ["--lr", "0.1"]'))
    return tuple(map(str, args))


def _backend_for(config: Config, listener: Listener, prompter: Prompter | None) -> Backend:
    if config.kubernetes:
        from launcher.ops.backends.kubernetes import KubeBackend

        return KubeBackend(config, listener)
    from launcher.ops.backends.ssh import SshBackend

    return SshBackend(config, listener, prompter)

"""The options that verbs share. They may stand before or after the verb."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from launcher.cli.terminal import Terminal
    from launcher.ops.cluster import Cluster

F = TypeVar("F", bound=Callable[..., Any])


class Shared:
    """Verbs get this as their first argument, and return their exit code."""

    def __init__(self) -> None:
        self.config: str | None = None
        self.hosts: tuple[str, ...] = ()
        self.python: str | None = None
        self.name: str | None = None
        self.json = self.verbose = False
        self._clusters: list[Cluster] = []

    @cached_property
    def terminal(self) -> "Terminal":
        from launcher.cli.terminal import Terminal

        return Terminal(json=self.json, verbose=self.verbose)

    def cluster(self, words: Sequence[str] = (), **settings: Any) -> "Cluster":
        """`words` are a script and its arguments, or only arguments."""
        from launcher.ops.cluster import Cluster

        if words:
            has_script = not words[0].startswith("-")
            settings.update(script=words[0] if has_script else None, args=words[has_script:])
        given = {"config": self.config, "hosts": self.hosts, "python": self.python, "name": self.name, **settings}
        self._clusters.append(Cluster(**given, on_event=self.terminal.show, prompter=self.terminal.prompter()))
        return self._clusters[-1]

    def close(self) -> None:
        if "terminal" in self.__dict__:
            self.terminal.end_progress()
        for cluster in self._clusters:
            cluster.close()


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value and option.name:
        shared = context.ensure_object(Shared)
        setattr(shared, option.name, shared.hosts + value if option.name == "hosts" else value)


def _all(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _shared(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, callback=_remember, expose_value=False, **settings)


def shared_options(function: F) -> F:
    return _all(
        _shared(
            "-c", "--config", type=click.Path(), metavar="FILE", help="The hosts file. Default: the nearest hosts.toml."
        ),
        _shared("-H", "--hosts", multiple=True, metavar="A,B", help="Use these hosts. Needs no file."),
        _shared("--python", metavar="PATH", help="The Python on every host."),
        _shared("--name", metavar="JOB", help="The job's name. Default: the project folder's."),
        _shared("--json", is_flag=True, help="Print the result as JSON."),
        _shared("--verbose", is_flag=True, help="Time each step, and show tracebacks."),
    )(function)


def verb(name: str, *, takes_a_command: bool = False) -> Callable[[Callable[..., int]], click.Command]:
    """With `takes_a_command`, everything from the first plain word on belongs to that command."""

    def decorate(function: Callable[..., int]) -> click.Command:
        settings = {"allow_interspersed_args": not takes_a_command}
        command = click.command(name, context_settings=settings)(click.pass_obj(function))
        return shared_options(command)

    return decorate


def script_options(function: F) -> F:
    return _all(
        click.argument("words", nargs=-1, type=click.Path(readable=False), metavar="[SCRIPT [ARG]...]"),
        click.option("--procs", type=click.IntRange(min=1), metavar="N", help="Ranks per host. Default: one per GPU."),
        click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Pods, on Kubernetes."),
    )(function)


def launch_options(function: F) -> F:
    return _all(
        script_options,
        click.option("--replace", is_flag=True, help="Stop a live run of this job first."),
        click.option("--force", is_flag=True, help="End whatever holds a pinned port."),
        click.option("--no-sync", is_flag=True, help="Use the code that is already on the hosts."),
    )(function)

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
    """The shared options' values. A verb gets this as its first argument, and returns its exit code."""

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

        choice = {"-c": self.config, "-H": ",".join(self.hosts), "--name": self.name}
        return Terminal(
            json=self.json, verbose=self.verbose, choice={key: word for key, word in choice.items() if word}
        )

    def cluster(self, words: Sequence[str] = (), **settings: Any) -> "Cluster":
        """Make the cluster that the options describe. `words` are a script and its arguments, or only arguments."""
        from launcher.ops.cluster import Cluster

        if words and words[0] == "--":
            settings.update(args=words[1:])
        elif words and (settings.get("module") is not None or words[0].startswith("-")):
            settings.update(args=words)
        elif words:
            settings.update(script=words[0], args=words[1:])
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
        _shared("--verbose", is_flag=True, help="Show the debug log, times and tracebacks."),
    )(function)


class _TakesAProgram(click.Command):
    """A verb whose words end with a program and its arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, click.Option) and not option.is_flag]
        with_value = {name for option in options for name in option.opts}
        at, after_module = 0, False
        while at < len(args) and args[at].startswith("-") and args[at] != "--" and not after_module:
            after_module = args[at].startswith(("-m", "--module"))
            at += 2 if args[at] in with_value else 1
        # click drops the first `--`. A second one stays in the words, and says that they are all arguments.
        if "-m" in with_value and at < len(args) and (after_module or args[at] == "--"):
            rest = args[at + 1 :] if args[at] == "--" else args[at:]
            args = [*args[:at], "--", "--", *rest] if rest else args[:at]
        return super().parse_args(ctx, args)


def _variables(context: click.Context, option: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("write NAME=VALUE")
    return dict(pair.split("=", 1) for pair in pairs)


def verb(name: str, *, takes_a_command: bool = False) -> Callable[[Callable[..., int]], click.Command]:
    """Make a function a verb. With `takes_a_command`, everything from the first plain word on is that command's."""

    def decorate(function: Callable[..., int]) -> click.Command:
        settings = {"allow_interspersed_args": not takes_a_command}
        kind = _TakesAProgram if takes_a_command else click.Command
        command = click.command(name, kind, context_settings=settings)(click.pass_obj(function))
        return shared_options(command)

    return decorate


def host_options(function: F) -> F:
    return _all(
        click.option(
            "--env", multiple=True, callback=_variables, metavar="NAME=VALUE", help="A variable for all ranks."
        ),
        click.option("--devices", metavar="0,1", help="The GPUs to use on each host."),
        click.option("--procs", type=click.IntRange(min=1), metavar="N", help="Ranks per host. Default: one per GPU."),
    )(function)


def script_options(function: F) -> F:
    return _all(
        click.argument("words", nargs=-1, type=click.Path(readable=False), metavar="[SCRIPT [ARG]...]"),
        click.option("-m", "--module", metavar="MODULE", help="Run a module. The words after it are its arguments."),
        host_options,
        click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Pods, on Kubernetes."),
        click.option("--share", multiple=True, metavar="PATH", help="Keep this path the same on every host."),
    )(function)


def launch_options(function: F) -> F:
    return _all(
        script_options,
        click.option("--gpus", type=click.IntRange(min=1), metavar="N", help="Take N free GPUs, on the fewest hosts."),
        click.option("--wait", is_flag=True, help="Queue the run until its GPUs are free."),
        click.option("--replace", is_flag=True, help="Stop a live run of this job first."),
        click.option("--force", is_flag=True, help="End whatever holds a pinned port."),
        click.option("--no-sync", is_flag=True, help="Use the code that is already on the hosts."),
    )(function)

"""The `ddpctl` command."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading

import click

from launcher import __version__
from launcher.cli.options import Shared, shared_options

VERBS = (
    "run",
    "start",
    "status",
    "logs",
    "wait",
    "stop",
    "test",
    "plan",
    "doctor",
    "init",
    "stacks",
    "attach",
    "runs",
    "jobs",
    "top",
    "sweep",
    "exec",
    "push",
    "pull",
    "join",
    "serve",
    "chat",
    "forward",
    "demo",
    "completion",
)
EXIT_TIMEOUT = 1.0  # seconds that a thread which is still busy may delay the exit


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in VERBS:
            return None
        command: click.Command = importlib.import_module(f"launcher.cli.verbs.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        is_unknown_verb = args[0] not in VERBS and not args[0].startswith("-")
        if is_unknown_verb and not ctx.resilient_parsing:
            import difflib

            guess = (
                [f"run {args[0]}"] if args[0].endswith((".py", ".sh")) else difflib.get_close_matches(args[0], VERBS, 1)
            )
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean `ddpctl {guess[0]}`?" if guess else ""))
        return super().resolve_command(ctx, args)


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ddpctl", message="%(prog)s %(version)s")
@shared_options
def ddpctl() -> None:
    """Make any machines that you can reach by ssh one PyTorch cluster.

    \b
    Example:
      ddpctl run -H gpu1,gpu2 train.py --epochs 3
    """


def main() -> None:
    # Start-up is mostly imports, which leave little garbage, so frequent collections only slow it down.
    gc.set_threshold(100_000)
    # Exit handlers run in reverse order, so this one follows those that restore the echo and remove temporary files.
    last_at_exit = contextlib.ExitStack()
    atexit.register(last_at_exit.close)
    shared = Shared()
    try:
        code = _run(shared)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        code = 141
    except KeyboardInterrupt:
        code = 130
    # Tearing the interpreter down only costs time, and threads may still be blocked on dead connections.
    last_at_exit.callback(os._exit, code)
    _exit_after(EXIT_TIMEOUT, code)
    sys.exit(code)


def _exit_after(seconds: float, code: int) -> None:
    """Limit Python's wait for threads that are not daemons, such as those of an interrupted download."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()


def _run(shared: Shared) -> int:
    try:
        try:
            with ddpctl.make_context("ddpctl", _arguments(), obj=shared) as context:
                return int(ddpctl.invoke(context) or 0)
        finally:
            shared.close()
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.ClickException as error:
        error.show()
        if shared.json or "--json" in sys.argv:
            from launcher.contract.errors import Finding

            shared.terminal.data({"ok": False, "findings": [Finding(error.format_message(), "see `ddpctl --help`")]})
        return error.exit_code
    except BrokenPipeError:
        raise
    except Exception as error:
        return shared.terminal.fail(error)


def _arguments() -> list[str]:
    if instruction := os.environ.get("_DDPCTL_COMPLETE"):
        from click.shell_completion import shell_complete

        raise click.exceptions.Exit(
            shell_complete(ddpctl, {"obj": Shared()}, "ddpctl", "_DDPCTL_COMPLETE", instruction)
        )
    return sys.argv[1:]

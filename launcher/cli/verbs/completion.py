import click

from launcher.cli.options import Shared, verb


@verb("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shared: Shared, shell: str) -> int:
    """Print the script that makes Tab complete verbs and options.

    \b
    Example:
      eval "$(ddpctl completion zsh)"
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    return shell_complete(root, {}, "ddpctl", "_DDPCTL_COMPLETE", f"{shell}_source")

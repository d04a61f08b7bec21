import click

from launcher.cli.options import Shared, verb


@verb("init")
@click.argument("names", nargs=-1, metavar="[HOST]...")
@click.option(
    "--from",
    "hostfile",
    type=click.Path(),
    metavar="FILE",
    help="Take the hosts from a DeepSpeed, Open MPI, MPICH or mlx.launch hostfile, or a plain list.",
)
@click.option("--no-check", is_flag=True, help="Write the file without logging in to the hosts.")
def command(shared: Shared, names: tuple[str, ...], hostfile: str | None, no_check: bool) -> int:
    """Survey hosts and write a hosts.toml for this project.

    It picks up requirements.txt or a uv project, and never replaces a file.

    \b
    Example:
      ddpctl init mini1 ml@mini2 'gpu[01-04]'
    """
    from launcher.cli.checkup import show_init
    from launcher.ops.cluster import Cluster

    terminal = shared.terminal
    written = Cluster.init(
        (*shared.hosts, *names),
        hostfile=hostfile,
        path=shared.config,
        python=shared.python,
        name=shared.name,
        check=not no_check,
        on_event=terminal.show,
        prompter=terminal.prompter(),
    )
    show_init(terminal, written)
    return 0

import click

from launcher.cli.options import Shared, verb


@verb("join")
@click.argument("host")
@click.option("--no-sync", is_flag=True, help="Use the code that is already on the host.")
def command(shared: Shared, host: str, no_sync: bool) -> int:
    """Bring a lost host, or a new one, into the running elastic job.

    torchrun then starts all ranks again in the larger group. The job needs min_hosts in [torchrun].

    \b
    Example:
      ddpctl join gpu3
    """
    from launcher.cli.outcome import report
    from launcher.ops.cluster import ssh_context
    from launcher.ops.join import join

    context = ssh_context(shared.cluster(), "join")
    return report(shared.terminal, join(context, host, python=shared.python, sync=not no_sync))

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

    return report(shared.terminal, shared.cluster().join(host, sync=not no_sync))

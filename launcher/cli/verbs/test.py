import click

from launcher.cli.options import Shared, verb


@verb("test")
@click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Pods, on Kubernetes.")
def command(shared: Shared, nodes: int | None) -> int:
    """Check the running API, or run an all-reduce on all hosts.

    A server gets real requests. For any other, every rank sums 8 MiB with the rest.

    \b
    Example:
      ddpctl test
    """
    from launcher.cli.tables import show_checkup

    return show_checkup(shared.terminal, shared.cluster(nodes=nodes).test())

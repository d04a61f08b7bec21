import click

from launcher.cli.options import Shared, verb


@verb("doctor")
@click.option("--nodes", type=click.IntRange(min=1), metavar="N", help="Pods, on Kubernetes.")
def command(shared: Shared, nodes: int | None) -> int:
    """Find what would break a job, before you launch one.

    It checks each host, every path between them, a detached process and a real all-reduce. It installs nothing, and
    leaves a running job alone.

    \b
    Example:
      ddpctl doctor -H gpu1,gpu2
    """
    from launcher.cli.checkup import show_doctor

    return show_doctor(shared.terminal, shared.cluster(nodes=nodes).doctor())

import click

from launcher.cli.options import Shared, verb


@verb("status")
@click.option("--watch", is_flag=True, help="Keep it live until the run ends.")
@click.option("--run", metavar="N", help="An earlier run. See `ddpctl runs`.")
def command(shared: Shared, watch: bool, run: str | None) -> int:
    """Show the latest run, per host and rank.

    Exits with 0 if it is running or has succeeded, else with 1.

    \b
    Example:
      ddpctl status --watch
    """
    from launcher.ops.cluster import connect_early

    cluster = shared.cluster()
    connect_early(cluster)
    if watch:
        from launcher.cli.watching import keep_showing

        status = keep_showing(shared.terminal, lambda: cluster.status(run))
    elif shared.json:
        shared.terminal.data(status := cluster.status(run))
    else:
        from launcher.cli.tables import show, status_screen

        show(shared.terminal, status_screen(status := cluster.status(run)))
    return 0 if status.state in ("starting", "running", "restarting", "succeeded") else 1

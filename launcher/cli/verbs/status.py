import click

from launcher.cli.options import Shared, verb


@verb("status")
@click.option("--watch", is_flag=True, help="Keep it live until the run ends.")
@click.option("--run", metavar="N", help="An earlier run. See `ddpctl runs`.")
@click.option("--record", is_flag=True, help="Show the run's command, commit, packages and uncommitted diff.")
def command(shared: Shared, watch: bool, record: bool, run: str | None) -> int:
    """Show the latest run, per host and rank.

    Exits with 0 if it is queued, is running or has succeeded, else with 1.

    \b
    Example:
      ddpctl status --watch
    """
    cluster = shared.cluster()
    cluster.connect()  # the logins go on while the modules that draw are imported
    if record:
        from launcher.cli.record import show_record

        show_record(shared.terminal, cluster.record(run))
        return 0
    if watch:
        from launcher.cli.watching import keep_showing

        status = keep_showing(shared.terminal, lambda: cluster.status(run))
    elif shared.json:
        shared.terminal.data(status := cluster.status(run))
    else:
        from launcher.cli.tables import show, status_screen

        show(shared.terminal, status_screen(status := cluster.status(run), shared.terminal.hint))
    return 0 if status.state in ("queued", "starting", "running", "restarting", "succeeded") else 1

from launcher.cli.options import Shared, verb


@verb("runs")
def command(shared: Shared) -> int:
    """List the runs that the hosts still keep.

    \b
    Example:
      ddpctl runs && ddpctl logs --run 7
    """
    from launcher.cli.tables import runs_table, show

    cluster = shared.cluster()
    runs = cluster.runs()
    if shared.json:
        shared.terminal.data({"runs": runs})
    elif runs:
        show(shared.terminal, runs_table(runs))
    else:
        shared.terminal.say(f"{cluster.config.job.name} has not run on these hosts")
    return 0

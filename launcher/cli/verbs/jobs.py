from launcher.cli.options import Shared, verb


@verb("jobs")
def command(shared: Shared) -> int:
    """List all your jobs on the hosts, whatever their names: live and queued ones first.

    \b
    Example:
      ddpctl jobs && ddpctl logs --name resnet
    """
    from launcher.cli.tables import jobs_table, show

    jobs = shared.cluster().jobs()
    if shared.json:
        shared.terminal.data({"jobs": jobs})
    elif jobs:
        show(shared.terminal, jobs_table(jobs))
    else:
        shared.terminal.say("no job of yours has run on these hosts")
    return 0

from launcher.cli.options import Shared, verb


@verb("stop")
def command(shared: Shared) -> int:
    """End the job on every host, and check that nothing is left.

    Its processes get SIGTERM, and SIGKILL after stop_grace. Exits with 0 if nothing was running, too.

    \b
    Example:
      ddpctl stop
    """
    from launcher.contract import wording

    stopped = shared.cluster().stop()
    if shared.json:
        shared.terminal.data(stopped)
    cleared = f"; ended {wording.counted(stopped.leftovers, 'process')} of a dead run" if stopped.leftovers else ""
    shared.terminal.say(f"{stopped.job} {'is stopped' if stopped.was_running else 'was not running'}{cleared}")
    return 0

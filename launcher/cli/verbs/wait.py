from launcher.cli.options import Shared, verb


@verb("wait")
def command(shared: Shared) -> int:
    """Wait for the latest run to end, and exit with its result.

    Meanwhile it brings back a host that returns. Ctrl-C only detaches.

    \b
    Example:
      ddpctl wait && ddpctl pull checkpoints
    """
    from launcher.cli.outcome import report

    return report(shared.terminal, shared.cluster().wait())

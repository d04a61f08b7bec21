from launcher.cli.options import Shared, verb


@verb("demo")
def command(shared: Shared) -> int:
    """Train a small bundled model on two local hosts.

    With -H it trains on those hosts instead.

    \b
    Example:
      ddpctl demo
    """
    from launcher.cli.outcome import report
    from launcher.ops.cluster import Cluster

    terminal = shared.terminal
    status = Cluster.demo(shared.hosts, python=shared.python, on_event=terminal.show, prompter=terminal.prompter())
    return report(terminal, status)

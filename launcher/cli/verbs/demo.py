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
    from launcher.ops.demo import demo_config

    return report(shared.terminal, shared.cluster(config=demo_config(shared.hosts, shared.python)).run(replace=True))

import contextlib
import json
import sys

import click

from launcher.cli.options import Shared, verb


@verb("top")
@click.option("--once", is_flag=True, help="Print it once. This is the default with --json, and in a pipe.")
@click.option("--watch", is_flag=True, help="With --json: go on, with one document to a line.")
def command(shared: Shared, once: bool, watch: bool) -> int:
    """Show each host's CPU, memory and GPUs, who holds each GPU, and the queue, until Ctrl-C.

    \b
    Example:
      ddpctl top
    """
    from launcher.cli.tables import show
    from launcher.cli.terminal import is_terminal
    from launcher.cli.top import Screen, keep_showing
    from launcher.contract.records import to_data

    cluster = shared.cluster()
    with contextlib.suppress(KeyboardInterrupt):
        if shared.json and watch and not once:
            for top in cluster.watch_top():
                print(json.dumps(to_data(top)), flush=True)
        elif shared.json:
            shared.terminal.data(cluster.top())
        elif once or not is_terminal(sys.stdout):
            show(shared.terminal, Screen().draw(cluster.top()))
        else:
            keep_showing(shared.terminal, cluster.watch_top())
    return 0

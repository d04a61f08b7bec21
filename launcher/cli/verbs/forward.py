import contextlib
import sys
import time

import click

from launcher.cli.options import Shared, verb


@verb("forward")
@click.argument("remote", required=False, metavar="[[HOST:]PORT]")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Here. Default: the same. 0: any free.")
def command(shared: Shared, remote: str | None, port: int | None) -> int:
    """Bring a port of a host, or else the job's API, to this machine, until Ctrl-C.

    HOST is that of rank 0 by default. It listens on loopback only, and prints the URL: for the API, the base URL
    for OpenAI clients.

    \b
    Example:
      ddpctl forward gpu2:6006
    """
    from launcher.cli.terminal import DIM

    cluster = shared.cluster()
    with cluster.forward(port, remote=remote) as forwarded, contextlib.suppress(KeyboardInterrupt):
        if shared.json:
            shared.terminal.data(forwarded)
        else:
            shared.terminal.say(forwarded.url if remote else forwarded.base_url, stream=sys.stdout)
        place = remote or cluster.config.job.name
        shared.terminal.say(f"this leads to {place}. Ctrl-C ends the forwarding, and not the job", DIM)
        while True:
            time.sleep(3600)
    return 0

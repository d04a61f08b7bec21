import contextlib
import sys
import time

import click

from launcher.cli.options import Shared, verb


@verb("forward")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Default: the API's own. 0: any free one.")
def command(shared: Shared, port: int | None) -> int:
    """Bring the job's API to this machine over SSH, until Ctrl-C.

    It prints the base URL for OpenAI clients, and listens on loopback only.

    \b
    Example:
      ddpctl forward --port 9000
    """
    from launcher.cli.terminal import DIM
    from launcher.ops.apiaccess import api_of, running_api
    from launcher.ops.cluster import ssh_context

    context = ssh_context(shared.cluster(), "forward")
    local_port = api_of(context.config).port if port is None else port
    with running_api(context, local_port) as url, contextlib.suppress(KeyboardInterrupt):
        if shared.json:
            shared.terminal.data({"url": url, "base_url": f"{url}/v1"})
        else:
            shared.terminal.say(f"{url}/v1", stream=sys.stdout)
        shared.terminal.say(f"this leads to {context.job}. Ctrl-C ends the forwarding, and not the job", DIM)
        while True:
            time.sleep(3600)
    return 0

import sys
from typing import Any

import click

from launcher.cli.options import Shared, verb


@verb("logs")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends. Ctrl-C only detaches.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Only this rank.")
@click.option("--host", metavar="NAME", help="Only this host.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Only the last N lines of each rank.")
@click.option("--run", metavar="N", help="An earlier run. See `ddpctl runs`.")
def command(shared: Shared, **choice: Any) -> int:
    """Print the job's lines, tagged with their host and rank.

    \b
    Example:
      ddpctl logs -f --rank 0 --tail 20
    """
    import json

    for lines in shared.cluster().logs(**choice):
        if shared.json:
            known = {"host": lines.host, "rank": lines.rank, "source": lines.source, "time": lines.time}
            print("\n".join(json.dumps({**known, "text": text}) for text in lines.text[:-1].split("\n")), flush=True)
        else:
            shared.terminal.lines(lines, sys.stdout)
    return 0

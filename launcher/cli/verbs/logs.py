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
@click.option("--trial", type=click.IntRange(min=0), metavar="N", help="Only this trial of a sweep.")
@click.option("--grep", metavar="REGEX", help="Only the lines that match.")
@click.option("--since", metavar="WHEN", help="Only lines since an age, such as 10m, or a time: 2026-03-01T14:30.")
@click.option("--timestamps", is_flag=True, help="Put the time before each line.")
def command(shared: Shared, timestamps: bool, **choice: Any) -> int:
    """Print the job's lines, tagged with their host and rank.

    \b
    Example:
      ddpctl logs -f --rank 0 --tail 20
    """
    import json
    from datetime import datetime

    from launcher.cli.outcome import outcome, say
    from launcher.cli.pipes import exit_when_unread

    cluster = shared.cluster()
    if choice["follow"]:
        exit_when_unread()
    for lines in cluster.logs(**choice):
        if shared.json:
            known = {"host": lines.host, "rank": lines.rank, "source": lines.source, "time": lines.time}
            print("\n".join(json.dumps({**known, "text": text}) for text in lines.text[:-1].split("\n")), flush=True)
        elif timestamps:
            stamp = datetime.fromtimestamp(lines.time).isoformat(timespec="milliseconds")
            text = "".join(f"{stamp} {line}\n" for line in lines.text[:-1].split("\n"))
            shared.terminal.lines(lines._replace(text=text), sys.stdout)
        else:
            shared.terminal.lines(lines, sys.stdout)
    if choice["follow"] and not (status := cluster.status(choice["run"])).live:
        say(shared.terminal, outcome(status, shared.terminal.hint))
    return 0

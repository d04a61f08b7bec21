import json
from typing import TYPE_CHECKING

import click

from launcher.cli.options import Shared, verb

if TYPE_CHECKING:
    from launcher.contract.results import Pulled


@verb("pull")
@click.argument("path", required=False)
@click.option("--to", type=click.Path(file_okay=False), metavar="DIR", help="Default: pulled/ in the project.")
@click.option("--run", metavar="N", help="With no PATH: an earlier run's outputs.")
@click.option("--watch", is_flag=True, help="Keep fetching until the latest run has ended.")
def command(shared: Shared, path: str | None, to: str | None, run: str | None, watch: bool) -> int:
    """Fetch a file or folder from every host that has it.

    PATH starts at the job's workdir, and may hold wildcards. Each host's files go into DIR/HOST/.
    With no PATH, it fetches the latest run's DDPCTL_OUT.

    \b
    Example:
      ddpctl pull checkpoints
    """
    from launcher.contract.records import to_data

    if watch and run:
        raise click.UsageError("--watch follows the latest run, and takes no --run.")
    cluster = shared.cluster()
    for pulled in cluster.watch_pull(path, to=to) if watch else [cluster.pull(path, to=to, run=run)]:
        if shared.json:
            print(json.dumps(to_data({"pulled": pulled}), indent=None if watch else 2), flush=True)
        _say(shared, pulled)
    return 0


def _say(shared: Shared, pulled: "list[Pulled]") -> None:
    from launcher.contract import wording

    for each in pulled:
        moved = (
            f"{wording.size(each.bytes)} fetched"
            if each.fetched
            else "already up to date"
            if each.files
            else "none fetched"
        )
        shared.terminal.say(f"{each.host}: {wording.counted(each.files, 'file')} in {each.folder} ({moved})")

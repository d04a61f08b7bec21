import click

from launcher.cli.options import Shared, verb


@verb("pull")
@click.argument("path")
@click.option("--to", type=click.Path(file_okay=False), metavar="DIR", help="Default: pulled/ in the project.")
def command(shared: Shared, path: str, to: str | None) -> int:
    """Fetch a file or folder from every host that has it.

    PATH starts at the job's workdir, and may hold wildcards. Each host's files go into DIR/HOST/.

    \b
    Example:
      ddpctl pull checkpoints
    """
    from pathlib import Path

    from launcher.contract import wording
    from launcher.ops.cluster import ssh_context
    from launcher.ops.pull import pull

    pulled = pull(ssh_context(shared.cluster(), "pull"), path, Path(to) if to else None)
    if shared.json:
        shared.terminal.data({"pulled": pulled})
    for each in pulled:
        moved = f"{wording.size(each.bytes)} fetched" if each.fetched else "already up to date"
        shared.terminal.say(f"{each.host}: {wording.counted(each.files, 'file')} in {each.folder} ({moved})")
    return 0

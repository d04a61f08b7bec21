import click

from launcher.cli.options import Shared, verb


@verb("push")
@click.argument("path", type=click.Path(readable=False))
@click.option("--to", metavar="DIR", help="The folder on the hosts. Default: the job's workdir.")
def command(shared: Shared, path: str, to: str | None) -> int:
    """Copy a file or folder to every host.

    The data leaves this machine once, and the hosts pass it on. Only what they lack travels.

    \b
    Example:
      ddpctl push data/tokens --to /scratch
    """
    from launcher.contract import wording

    pushed = shared.cluster().push(path, to=to)
    if shared.json:
        shared.terminal.data({"pushed": pushed})
    for each in pushed:
        moved = f"{wording.size(each.bytes)} received" if each.changed else "already up to date"
        where = f"in {each.folder} ({moved})" if each.folder else "on a disk that it shares with another host"
        shared.terminal.say(f"{each.host}: {wording.counted(each.files, 'file')} {where}")
    return 0

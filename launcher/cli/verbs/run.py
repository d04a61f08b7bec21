from launcher.cli.options import Shared, launch_options, verb


@verb("run", takes_a_command=True)
@launch_options
def command(
    shared: Shared,
    words: tuple[str, ...],
    replace: bool,
    force: bool,
    no_sync: bool,
    gpus: int | None,
    wait: bool,
    **sizes: int | None,
) -> int:
    """Launch the job, stream its logs, and exit with its result.

    Everything after SCRIPT belongs to the script. Ctrl-C stops the job on every host; a lost connection does not.

    \b
    Example:
      ddpctl run -H gpu1,gpu2 train.py --epochs 3
    """
    from launcher.cli.outcome import report

    cluster = shared.cluster(words, **sizes)
    return report(shared.terminal, cluster.run(replace=replace, force=force, sync=not no_sync, gpus=gpus, wait=wait))

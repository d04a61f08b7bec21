from launcher.cli.options import Shared, launch_options, verb


@verb("start", takes_a_command=True)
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
    """Launch the job, and return once it is up.

    Up means that its API is healthy; or, without one, that every rank has reached rank 0 or has lived for 10 s.

    \b
    Example:
      ddpctl start --replace train.py --lr 0.01
    """
    from launcher.cli.outcome import report

    cluster = shared.cluster(words, **sizes)
    return report(shared.terminal, cluster.start(replace=replace, force=force, sync=not no_sync, gpus=gpus, wait=wait))

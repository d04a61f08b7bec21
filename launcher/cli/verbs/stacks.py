import sys

from launcher.cli.options import Shared, verb


@verb("stacks")
def command(shared: Shared) -> int:
    """Show where every rank stands, the odd one out first.

    It works while a rank is blocked in native code, and leaves the job running.

    \b
    Example:
      ddpctl stacks
    """
    from launcher.cli.outcome import say, stack_lines

    groups = shared.cluster().stacks()
    if shared.json:
        shared.terminal.data({"stacks": groups})
    else:
        say(shared.terminal, stack_lines(groups), sys.stdout)
    return 0

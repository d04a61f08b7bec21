import contextlib
import json
import sys

import click

from launcher.cli.options import Shared, verb


@verb("attach")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Default: the lowest that waits.")
@click.option("--trial", type=click.IntRange(min=0), metavar="N", help="In a sweep: this trial's rank.")
def command(shared: Shared, rank: int | None, trial: int | None) -> int:
    """Open pdb on a rank that waits in breakpoint().

    `continue` lets the rank go on. Ctrl-D leaves it waiting.

    \b
    Example:
      ddpctl attach --rank 3
    """
    from launcher.cli.terminal import DIM, is_terminal, plain

    if is_terminal(sys.stdin):
        with contextlib.suppress(ImportError):  # Windows has none
            import readline  # noqa: F401 (it gives `input` a history)

    with shared.cluster().attach(rank, trial=trial) as debugger:
        known = {"host": debugger.host, "rank": debugger.rank, "trial": debugger.trial}
        shared.terminal.say(f"rank {debugger.rank} on {debugger.host} waits at {debugger.where}", DIM)
        output = "(Pdb) "
        with contextlib.suppress(EOFError):
            while True:
                text, newline, prompt = plain(output).rpartition("\n")
                if shared.json:
                    print(json.dumps({**known, "output": output, "waiting": debugger.waiting}), flush=True)
                else:
                    print(text, end=newline, flush=True)
                if not debugger.waiting:
                    break
                output = debugger.send(input("" if shared.json else prompt))
    state = "still waits; `ddpctl attach` returns to it" if debugger.waiting else "has left the debugger"
    shared.terminal.say(f"rank {debugger.rank} {state}", DIM)
    return 0

import sys

import click

from launcher.cli.options import Shared, verb


@verb("exec", takes_a_command=True)
@click.argument("argv", nargs=-1, required=True, metavar="-- CMD [ARG]...")
def command(shared: Shared, argv: tuple[str, ...]) -> int:
    """Run a command on all hosts, and fold identical output.

    It runs in the job's workdir, with its Python, env and secrets. No shell reads it. The exit code is the highest.

    \b
    Example:
      ddpctl exec -- python -m pip list
    """
    from launcher.cli.terminal import BOLD, RED
    from launcher.contract import wording

    terminal = shared.terminal
    executed = shared.cluster().exec(argv)
    if shared.json:
        terminal.data({"ok": executed.exit_code == 0, **executed._asdict()})
    else:
        for result in executed.results:
            failed = f" (exit code {result.exit_code})" if result.exit_code else ""
            terminal.say(f"== {wording.host_list(result.hosts)}{failed}", RED if failed else BOLD, sys.stdout)
            if result.output:
                terminal.say(result.output.removesuffix("\n"), "", sys.stdout)
    for finding in executed.findings:
        terminal.finding(finding)
    return executed.exit_code

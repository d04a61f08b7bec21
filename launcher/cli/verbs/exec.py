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
    from launcher.ops.cluster import ssh_context
    from launcher.ops.execute import execute

    terminal = shared.terminal
    answers, findings = execute(ssh_context(shared.cluster(), "exec"), argv)
    code = 3 if findings else min(max(answer.exit_code for answer in answers), 255)
    if shared.json:
        terminal.data({"ok": code == 0, "results": answers, "findings": findings})
    for answer in () if shared.json else answers:
        failed = f" (exit code {answer.exit_code})" if answer.exit_code else ""
        terminal.say(f"== {wording.host_list(answer.hosts)}{failed}", RED if failed else BOLD, sys.stdout)
        if answer.output:
            terminal.say(answer.output.removesuffix("\n"), "", sys.stdout)
    for finding in findings:
        terminal.finding(finding)
    return code

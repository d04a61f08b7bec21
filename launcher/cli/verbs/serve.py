import shlex
from typing import Any

import click

from launcher.cli.options import Shared, host_options, verb


@verb("serve")
@click.argument("model", type=click.Path(readable=False), metavar="MODEL")
@click.option("--port", type=click.IntRange(1, 65535), metavar="N", help="The API's, on the first host. Default: 8100.")
@host_options
@click.option("--replace", is_flag=True, help="Stop any live run of this job first.")
def command(shared: Shared, model: str, port: int | None, replace: bool, **settings: Any) -> int:
    """Split a language model over the hosts, and return once it answers.

    MODEL is a name on the Hugging Face hub, or a path. If the job serves another model, that one answers until this
    one is on the hosts.

    \b
    Example:
      ddpctl serve HuggingFaceTB/SmolLM2-135M-Instruct -H mini1,mini2
    """
    from launcher.cli.outcome import report
    from launcher.cli.terminal import GREEN

    terminal, status = shared.terminal, shared.cluster(**settings).serve(model, port=port, replace=replace)
    if not status.live:
        return report(terminal, status)
    if shared.json:
        terminal.data(status)
    terminal.say(f"{status.job} is up, and serves {model}", GREEN)
    given = {"-c": shared.config, "-H": ",".join(shared.hosts), "--python": shared.python, "--name": shared.name}
    same = [word for option, value in given.items() if value for word in (option, value)]
    uses = {"chat": "talk to it", "forward": "bring its API and its page to this machine", "stop": "end it"}
    commands = {shlex.join(["ddpctl", name, *same]): use for name, use in uses.items()}
    for line, use in commands.items():
        terminal.say(f"  {line:{max(map(len, commands))}}  # {use}")
    return 0

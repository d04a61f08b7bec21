import contextlib
import sys
from typing import TYPE_CHECKING

import click

from launcher.cli.options import Shared, verb

if TYPE_CHECKING:
    from launcher import Chat
    from launcher.cli.terminal import Terminal


@verb("chat")
@click.argument("message", nargs=-1)
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--temperature", type=click.FloatRange(0, 2), metavar="T", help="0 is greedy. Default: the server's.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The longest answer.")
def command(
    shared: Shared, message: tuple[str, ...], system: str | None, temperature: float | None, max_tokens: int | None
) -> int:
    """Talk to the running model.

    With a MESSAGE, or with text piped in, it prints one answer and ends.

    \b
    Examples:
      ddpctl chat
      ddpctl chat "Name three rivers"
    """
    interactive = not message and sys.stdin.isatty() and not shared.json
    question = "" if interactive else " ".join(message) or sys.stdin.buffer.read().decode(errors="replace").strip()
    if not interactive and not question:
        raise click.UsageError("There is nothing to ask: give a MESSAGE, or run this in a terminal.")
    with shared.cluster().chat(system=system, temperature=temperature, max_tokens=max_tokens) as chat:
        if interactive:
            _converse(chat, shared.terminal)
        elif shared.json:
            shared.terminal.data({"model": chat.model, "answer": "".join(chat.ask(question))})
        else:
            _answer(chat, question)
    return 0


def _converse(chat: "Chat", terminal: "Terminal") -> None:
    from launcher.cli.terminal import DIM
    from launcher.contract.errors import DdpctlError
    from launcher.contract.wording import counted

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing and a history)
    terminal.say(f"{chat.model}. Ctrl-C cuts an answer short, /clear starts over, /exit or Ctrl-D leaves", DIM)
    while (question := _next_question()) != "/exit":
        try:
            if question == "/clear":
                chat.clear()
            elif question:
                _answer(chat, question)
                if chat.forgotten:
                    terminal.say(f"the context was full: forgot the oldest {counted(chat.forgotten, 'exchange')}", DIM)
        except KeyboardInterrupt:
            continue
        except DdpctlError as error:
            terminal.finding(error.findings[0])


def _next_question() -> str:
    try:
        return input("> ").strip()
    except (EOFError, KeyboardInterrupt):
        print()
        return "/exit"


def _answer(chat: "Chat", question: str) -> None:
    from launcher.cli.terminal import plain

    piece = None
    try:
        with contextlib.closing(chat.ask(question)) as pieces:
            for piece in pieces:
                print(plain(piece), end="", flush=True)
    finally:
        if piece is not None:
            print()

"""`status --record`."""

import shlex
import sys

from launcher.cli.terminal import BOLD, Terminal
from launcher.contract import wording
from launcher.contract.results import RunRecord


def show_record(terminal: Terminal, record: RunRecord) -> None:
    if terminal.json:
        terminal.data(record)
        return
    by_packages: dict[str, list[str]] = {}
    for host, versions in record.packages.items():
        by_packages.setdefault("\n".join(f"{name}=={number}" for name, number in versions.items()), []).append(host)
    commit = record.commit and record.commit + (", with changes or new files" if record.dirty else "")
    sections = {
        "command": shlex.join(record.command),
        "commit": commit,
        "uncommitted changes": record.diff.removesuffix("\n"),
        **{f"packages on {wording.host_list(hosts)}": text for text, hosts in by_packages.items()},
    }
    for title, text in sections.items():
        if text:
            terminal.say(f"{title}:", BOLD, sys.stdout)
            terminal.say(text, stream=sys.stdout)

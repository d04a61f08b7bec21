"""Groups ranks by their stacks."""

import re
from collections.abc import Mapping, Sequence

from launcher.contract.status import StackGroup
from launcher.diagnose.texts import remedy_for
from launcher.diagnose.tracebacks import stack_frames

_THREAD = re.compile(r"^(?:Thread 0x|Stack \().*$", re.MULTILINE)
_WAITING = re.compile(r"torch[/\\](distributed|autograd|cuda|nn[/\\]parallel)[/\\]")


def group_stacks(dumps: Mapping[tuple[str, int], str], workdirs: Mapping[str, str]) -> list[StackGroup]:
    """Groups the ranks whose main threads have the same stack. `dumps` are by host and rank.

    The likeliest culprit comes first: a group that is not waiting for its peers, and then the smallest.
    """
    groups: dict[str, list[tuple[int, str]]] = {}
    for (host, rank), dump in dumps.items():
        groups.setdefault(_main_thread(dump, workdirs.get(host, "")), []).append((rank, host))
    found = [
        StackGroup(
            ranks=tuple(sorted(rank for rank, _ in members)),
            hosts=tuple(dict.fromkeys(host for _, host in sorted(members))),
            stack=stack,
            remedy=remedy_for(stack),
        )
        for stack, members in groups.items()
    ]
    return sorted(found, key=lambda group: (_usualness(group), group.ranks))


def odd_one(groups: Sequence[StackGroup]) -> StackGroup | None:
    """Returns the first group, unless the second is just as likely to be the culprit."""
    if len(groups) == 1:
        return groups[0] if len(groups[0].ranks) == 1 else None
    return groups[0] if groups and _usualness(groups[0]) < _usualness(groups[1]) else None


def waits_for_peers(group: StackGroup) -> bool:
    return bool(_WAITING.search(group.stack.rpartition("\n")[2]))


def _usualness(group: StackGroup) -> tuple[bool, int]:
    return waits_for_peers(group), len(group.ranks)


def _main_thread(dump: str, workdir: str) -> str:
    # The main thread comes last in each dump, and the text may hold several dumps.
    return "\n".join(stack_frames(_THREAD.split(dump)[-1], workdir)) or dump.strip()

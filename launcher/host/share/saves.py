"""Which files make up one save, and whether a save is complete. These are judgements from names and sizes."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Callable

from launcher.host.share.versions import Version

UNNUMBERED = -1
SHRUNK = 0.9  # of its size in the last save
SMALL = 4096  # bytes; below this, sizes vary too much to judge by

_COUNT, _SAVE, _NUMBER = "step|epoch|iter|iteration", "ckpt|checkpoint|snapshot", r"s?[-_=]?(\d{1,18})"
# The surest first, since an outer folder may be named after a seed or a setting, and a file after its rank.
_STEPS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"^(?:.*/)?[^/]*?(?:{_COUNT}|{_SAVE}){_NUMBER}[^/]*/",
        rf"(?:{_COUNT}){_NUMBER}",
        r"(?:^|/)(\d{1,18})/",
    )
]
_STEP_OR_RANK = re.compile(rf"(?:{_SAVE}){_NUMBER}|(?:model|weights)[-_](\d{{1,18}})\.\w+$", re.IGNORECASE)
_OF_A_RANK = re.compile(r"(rank|shard)[-_]?\d")
_TEMPORARY = re.compile(r"(^|[/._-])tmp([/._-]|$)|\.(temp|part|partial|incomplete)$|(^|/)(\.ddpctl|\.nfs)")

Files = Mapping[str, Version]


def step_of(name: str) -> int:
    """The files with one step number in their paths are one save, and so are all those without any."""
    found = _find_step(name)
    return int(found[found.lastindex or 0]) if found else UNNUMBERED


def numbered_by_rank(files: Files, hosts: int) -> set[str]:
    """Finds names such as `ckpt_0.pt` and `ckpt_1.pt` whose numbers are ranks: they count from 0, on every host."""
    groups: dict[str, list[str]] = defaultdict(list)
    for name, version in files.items():
        if version.exists and (found := _find_step(name)) and found.re is _STEP_OR_RANK:
            groups[_without_step(name)].append(name)
    return {
        name
        for names in groups.values()
        if sorted(map(step_of, names)) == list(range(len(names)))
        and len({files[name].writer for name in names}) >= max(2, hosts)
        for name in names
    }


def is_temporary(name: str) -> bool:
    return bool(_TEMPORARY.search(name))


def family_of(name: str) -> str:
    """The shards of one checkpoint differ only in their numbers."""
    return re.sub(r"\d+", "#", name)


def companions(name: str, head: bytes, tail: bytes) -> tuple[str, ...]:
    """Lists the files that torch.distributed.checkpoint and transformers' Trainer write along with this one."""
    folder, base = posixpath.split(name)
    found = []
    if base.endswith(".distcp"):
        found = [".metadata"]
    elif base == ".metadata":
        found = sorted({each.decode() for each in re.findall(rb"__\d+_\d+\.distcp", head + b" " + tail)})
    elif re.search(r"(^|/)checkpoint-\d+$", folder):
        found = {"training_args.bin": ["trainer_state.json"], "rng_state_0.pth": ["rng_state_1.pth"]}.get(base, [])
    return tuple(posixpath.join(folder, each) for each in found)


def flaw_in(written: Files, before: Files, hosts: int, step_of: Callable[[str], int]) -> str | None:
    """Says why the files that were `written` for one step are not a whole save.

    `before` has the files that were there already, and `hosts` counts the hosts with ranks.
    """
    step, before = step_of(next(iter(written))), _of_the_same_series(written, before)
    same_step = {name: version for name, version in before.items() if step_of(name) == step}
    pattern = _pattern_before(step, before, step_of)
    for name, version in written.items():
        earlier = same_step.get(name) or pattern.get(_without_step(name))
        if version.whole is False or (version.whole is None and earlier and _has_shrunk(version, earlier)):
            return f"{name} was not written to its end"
        if missing := [each for each in version.needs if each not in written]:
            return f"{missing[0]} was not written"
    present = {_without_step(name) for name in (*written, *same_step)}
    families = set(map(family_of, present))
    # A save with other files than before may be of another kind, but it still needs all of its shards.
    if lacking := [
        name for name in pattern.keys() - present if present < pattern.keys() or family_of(name) in families
    ]:
        return f"it has no {min(lacking)}"
    return _missing_shard(written, same_step, None if present & pattern.keys() else hosts)


def _of_the_same_series(written: Files, before: Files) -> Files:
    """Leaves out the saves that another experiment numbered in another folder."""

    def folder_of(name: str) -> str | None:
        found = _find_step(name)
        return posixpath.dirname(name[: found.start(found.lastindex or 0)]) if found else None

    folders = set(map(folder_of, written))
    own = {name for name in before if folder_of(name) in folders}
    saves = {before[name].save for name in own}  # one save may span folders, such as model/ and optimizer/
    return {name: version for name, version in before.items() if name in own or version.save in saves}


def _has_shrunk(version: Version, earlier: Version) -> bool:
    is_emptied = not version.size and earlier.size > 0
    return version.link is None and (is_emptied or (earlier.size >= SMALL and version.size < SHRUNK * earlier.size))


def _find_step(name: str) -> re.Match[str] | None:
    return next((found for pattern in (*_STEPS, _STEP_OR_RANK) if (found := pattern.search(name))), None)


def _without_step(name: str) -> str:
    found = _find_step(name)
    if not found:
        return name
    start, end = found.span(found.lastindex or 0)
    return f"{name[:start]}N{name[end:]}"


def _pattern_before(step: int, before: Files, step_of: Callable[[str], int]) -> dict[str, Version]:
    """The files that the last two saves before this step have in common."""
    saves: dict[int, dict[str, Version]] = defaultdict(dict)
    for name, version in before.items():
        if UNNUMBERED < (number := step_of(name)) < step:
            saves[number][_without_step(name)] = version
    last = [saves[number] for number in sorted(saves)[-2:]]
    return {name: version for name, version in last[-1].items() if name in last[0]} if last else {}


def _missing_shard(written: Files, same_step: Files, hosts: int | None) -> str | None:
    """With `hosts`, there is no earlier step to compare with, and shards are expected from that many."""
    families: dict[str, dict[str, Version]] = defaultdict(dict)
    for name, version in written.items():
        families[family_of(name)][name] = version
    for family, members in families.items():
        writers = {version.writer for version in members.values()}
        old = {name: version for name, version in same_step.items() if family_of(name) == family}
        is_rewrite = any(name in old or version.earlier_save for name, version in members.items())
        stale = [name for name, version in old.items() if name not in members and version.writer not in writers]
        if is_rewrite and stale:
            return f"{stale[0]} was not written again with the other shards"
        is_sharded = len(writers) > 1 or any(_OF_A_RANK.search(name) for name in members)
        is_first = not old and not is_rewrite
        if hosts and is_first and is_sharded and len(writers) < hosts:
            return f"only {len(writers)} of {hosts} hosts wrote a shard like {min(members)}"
    return None

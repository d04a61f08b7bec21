"""Telling the user which paths to share."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.errors import Finding
from launcher.contract.sharing import is_under

_FOR_CHECKPOINTS = re.compile(r"ckpt|checkpoint|snapshot|^out", re.IGNORECASE)


def differing_checkpoints(config: Config, found: Mapping[str, Mapping[str, str]]) -> Finding | None:
    """`found` has each host's checkpoints, with their fingerprints."""
    names = sorted({name for files in found.values() for name in files if not is_under(name, config.job.shared)})
    differing = _differing(names, found)
    if not differing or (config.torchrun and config.torchrun.min_hosts):
        return None
    return Finding(_describe(differing, found), f"to resume from them, {line_to_add(config, differing)}", (), "warning")


def checkpoints_out_of_reach(config: Config, found: Mapping[str, Mapping[str, str]]) -> Finding | None:
    """For a run that is placed on some of the hosts, and so gets only the shared files that those have."""
    names = sorted({name for files in found.values() for name in files if is_under(name, config.job.shared)})
    if not (differing := _differing(names, found)):
        return None
    message = f"{_describe(differing, found)}. With --gpus, only the hosts that the run gets share their files"
    return Finding(message, "to resume, name the hosts that have the newest with -H", (), "warning")


def _differing(names: Iterable[str], found: Mapping[str, Mapping[str, str]]) -> list[str]:
    return [name for name in names if len({files.get(name) for files in found.values()}) > 1]


def _describe(differing: Sequence[str], found: Mapping[str, Mapping[str, str]]) -> str:
    holders = [host for host, files in found.items() if differing[0] in files]
    how = f"is only on {wording.some(holders)}" if len(holders) < len(found) else "differs between the hosts"
    rest = f", and {wording.counted(len(differing) - 1, 'more file')} like it" if differing[1:] else ""
    return f"the hosts do not have the same checkpoints: {differing[0]} {how}{rest}"


def line_to_add(config: Config, names: Iterable[str]) -> str:
    paths = dict.fromkeys([*config.job.shared, *(_path_to_share(config, name) for name in names)])
    return f"add this to [job]: shared = {json.dumps(list(paths), ensure_ascii=False)}"


def _path_to_share(config: Config, name: str) -> str:
    """The outermost folder of a file that the project does not need synced, or else the file."""
    parts = name.split("/")
    for depth in range(1, len(parts)):
        folder = config.project.joinpath(*parts[:depth])
        holds_only_output = _FOR_CHECKPOINTS.search(folder.name) and not any(folder.rglob("*.py"))
        if holds_only_output or not any(folder.glob("[!.]*")):
            return "/".join(parts[:depth]) + "/"
    return name

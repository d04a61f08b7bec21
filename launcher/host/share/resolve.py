"""Which version of each file all hosts are to hold. Every host works that out from the same listings, without I/O."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from launcher.host.share.saves import UNNUMBERED, family_of, flaw_in, numbered_by_rank, step_of
from launcher.host.share.versions import Listing, Version
from launcher.host.transfer.formats import is_log

HOLD = 60.0  # seconds for which a running job's save may look incomplete, before it is taken as it is

# While "running" or "halted", a doubtful save waits. Once "interrupted" it is rejected, and once "succeeded" accepted.
Moment = Literal["running", "halted", "interrupted", "succeeded"]


class Resolution(NamedTuple):
    wanted: dict[str, Version]  # a file that is not named here is left as it is, unless it is rejected
    rejected: dict[tuple[str, str], str]  # the reasons, by name and id


def resolve(
    listings: Sequence[Listing], moment: Moment, now: float, hosts: int, *, all_here: bool = True
) -> Resolution:
    """Unless `all_here`, nothing is decided: an absent host may hold the rest of a save, or the one before it."""
    rejected = {(name, id): reason for listing in listings for name, id, reason in listing.rejected}
    if not all_here:
        return Resolution({}, rejected)
    busy = {name for listing in listings for name in listing.busy}
    while True:
        found = _candidates(listings, rejected)
        saves = _Saves(found, busy, moment, now, hosts)
        if moment != "interrupted" or not saves.held:
            return Resolution(saves.wanted(), rejected)
        for name in saves.held:
            version, reason = saves.newest[name], saves.flaw_of(name)
            rejected.update(dict.fromkeys([(name, version.id), *_rest_of_a_lost_save(name, version, found)], reason))


def _candidates(listings: Iterable[Listing], rejected: Container[tuple[str, str]]) -> dict[str, list[Version]]:
    by_name: dict[str, list[Version]] = defaultdict(list)
    for listing in listings:
        for name, version in listing.versions.items():
            if (name, version.id) not in rejected:
                by_name[name].append(version)
    return {name: _with_saves(versions) for name, versions in by_name.items()}


def _with_saves(versions: list[Version]) -> list[Version]:
    """A version is not pending if any host says so, or if it is on a disk that several hosts share."""
    saves = {version.id: version.save for version in versions if version.save}
    holders = Counter(version.content for version in versions if version.exists)
    distinct = {version.id: version for version in versions}.values()
    return [
        each._replace(save=saves.get(each.id) or (each.id if holders[each.content] > 1 else "")) for each in distinct
    ]


def _newest(versions: Sequence[Version]) -> Version | None:
    """A deletion counts only against the versions that its host knew of."""
    files = [version for version in versions if version.exists]
    valid = [
        each for each in versions if each.exists or all(each.follows(file) or file.follows(each) for file in files)
    ]
    return max(valid, key=lambda version: (version.time, version.writer), default=None)


def _rest_of_a_lost_save(name: str, version: Version, found: Mapping[str, list[Version]]) -> list[tuple[str, str]]:
    """If a rejected file was written over the only copy of its last version, the rest of that save must go too."""
    lost = version.earlier_save
    if not version.exists or not lost or any(each.save == lost for each in found[name]):
        return []
    return [
        (other, each.id)
        for other, versions in found.items()
        for each in versions
        if each.save == lost and (family_of(other) == family_of(name) or any(v.time < each.time for v in versions))
    ]


class _Saves:
    """Sorts the pending versions into saves, and judges each."""

    def __init__(
        self, found: Mapping[str, list[Version]], busy: set[str], moment: Moment, now: float, hosts: int
    ) -> None:
        self.newest = {name: best for name, versions in found.items() if (best := _newest(versions))}
        self.held: set[str] = set()
        self._flaws: dict[int, str] = {}  # by step
        self._shards = numbered_by_rank(self.newest, hosts)
        self._busy, self._busy_steps = busy, {self._step_of(name) for name in busy if not is_log(name)}
        self._moment, self._now, self._hosts = moment, now, hosts
        self._before = {
            name: best
            for name, versions in found.items()
            if (best := _newest([each for each in versions if each.save])) and best.exists and not is_log(name)
        }
        self._pending: dict[int, dict[str, Version]] = defaultdict(dict)
        for name, version in self.newest.items():
            if not version.save and version.exists and not is_log(name):
                self._pending[self._step_of(name)][name] = version
        if moment != "succeeded":
            self._judge()

    def wanted(self) -> dict[str, Version]:
        saves: dict[str, str] = {}
        for files in self._pending.values():
            ids = " ".join(sorted(version.id for version in files.values()))
            saves.update(dict.fromkeys(files, hashlib.sha256(ids.encode()).hexdigest()[:12]))
        return {
            name: version._replace(save=version.save or saves.get(name, version.id))
            for name, version in self.newest.items()
            if name not in self.held
            and name not in self._busy
            and (is_log(name) or self._step_of(name) not in self._busy_steps)
        }

    def flaw_of(self, name: str) -> str:
        return self._flaws.get(self._step_of(name)) or next(iter(self._flaws.values()), "")

    def _step_of(self, name: str) -> int:
        return UNNUMBERED if name in self._shards else step_of(name)

    def _judge(self) -> None:
        latest_is_flawed = False
        for step, files in sorted(self._pending.items(), key=lambda item: (item[0] == UNNUMBERED, item[0])):
            if step in self._busy_steps:
                continue
            flaw = flaw_in(files, self._before, self._hosts, self._step_of)
            if flaw and self._has_waited(files.values()):
                self.held.update(name for name, version in files.items() if version.whole is False)
                flaw = None
            # A file without a step number, such as `latest`, may point to the newest save.
            if flaw or (step == UNNUMBERED and latest_is_flawed):
                self.held.update(files)
                self._flaws.update({step: flaw} if flaw else {})
            else:
                self._before.update(files)
            latest_is_flawed = bool(flaw) or (step == UNNUMBERED and latest_is_flawed)
        self._judge_deletions(latest_is_flawed)

    def _judge_deletions(self, latest_is_flawed: bool) -> None:
        """An old save goes as a whole, and only together with the arrival of the one that replaces it."""
        deleted = {name: version for name, version in self.newest.items() if not version.exists and not version.save}
        remaining = {self._step_of(name) for name in self._before if self.newest[name].exists} if deleted else set()
        for name, version in deleted.items():
            is_partial = name in self._before and (step := self._step_of(name)) != UNNUMBERED and step in remaining
            if latest_is_flawed or ((self._busy_steps or is_partial) and not self._has_waited([version])):
                self.held.add(name)

    def _has_waited(self, versions: Iterable[Version]) -> bool:
        return self._moment == "running" and self._now - max(version.time for version in versions) > HOLD

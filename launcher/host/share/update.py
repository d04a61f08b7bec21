"""Bringing one host's files in line with a resolution. All new content is fetched before any is put in place."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from typing import Callable

from launcher.host.share.resolve import Resolution
from launcher.host.share.store import Held, Step, Store
from launcher.host.share.versions import Rejection, Version
from launcher.host.transfer import draft


class Overtaken(Exception):
    """A file changed on this host while its replacement was being fetched, or the hub has given another order."""


def plan_steps(store: Store, resolution: Resolution, aside: str | None) -> Iterator[Step]:
    """A version that would be lost goes to `aside`. Without that folder it stays, since a rank may be using it."""
    for name in {*resolution.wanted, *store.files}:
        held, wanted = store.files.get(name), resolution.wanted.get(name)
        own = held.version if held else None
        is_rejected = own is not None and (name, own.id) in resolution.rejected
        if wanted is None and not is_rejected:
            continue
        if wanted and (own.content == wanted.content if own else not wanted.exists):
            continue
        would_be_lost = bool(own and own.exists and (is_rejected or not (wanted and wanted.follows(own))))
        if aside or not would_be_lost:
            yield Step(name, held.stamp if held else None, wanted, aside if would_be_lost else None)


def update(
    store: Store, resolution: Resolution, steps: list[Step], stage: Callable[[str, Version], None]
) -> list[Step]:
    """Returns the steps as they were taken."""
    arriving = [(step.name, step.version) for step in steps if step.version and step.version.exists]
    if arriving:
        have = sum(draft.size_of(draft.draft_path(store.drafts, name)) for name, _ in arriving)
        draft.require_room(store.workdir, sum(version.size for _, version in arriving) - have)
    for name, version in arriving:
        stage(name, version)
    if any(store.stamp_of(step.name) != step.before for step in steps):
        raise Overtaken("the files keep changing")
    # In the order of writing, so that a file that marks a save as complete comes after the rest, as it did at first.
    steps = sorted((_unless_same(store, step) for step in steps), key=lambda step: _turn(step, arriving))
    has_news = _adopt(store, resolution)
    if steps or has_news:
        store.commit(steps)
    if steps:
        shutil.rmtree(store.drafts, ignore_errors=True)
    return steps


def _turn(step: Step, arriving: list[tuple[str, Version]]) -> tuple[int, float]:
    if step.version and step.version.exists:
        return 1, step.version.time
    is_in_the_way = any(name.startswith(f"{step.name}/") or step.name.startswith(f"{name}/") for name, _ in arriving)
    return (0 if is_in_the_way else 2), 0.0


def _unless_same(store: Store, step: Step) -> Step:
    """A file need not be set aside for one with the same content."""
    old, new = store.place_of(step.name), draft.draft_path(store.drafts, step.name)
    is_replaced = step.aside and step.version and step.version.exists and os.path.isfile(old) and os.path.isfile(new)
    return step._replace(aside=None) if is_replaced and draft.same_content(old, new) else step


def _adopt(store: Store, resolution: Resolution) -> bool:
    """Records what was decided about files that need no change. Returns whether any of that is new."""
    known = {each[:2] for each in store.rejected}
    rejected = [
        each for key, reason in resolution.rejected.items() if (each := Rejection(*key, reason))[:2] not in known
    ]
    store.rejected = (*store.rejected, *rejected)
    adopted = {
        name: Held(wanted, held.stamp)
        for name, wanted in resolution.wanted.items()
        if (held := store.files.get(name)) and held.version != wanted and held.version.content == wanted.content
    }
    store.files.update(adopted)
    return bool(rejected or adopted)

"""The environment that a job's process really gets: the host's own, with the plan's on top."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping


def compose(
    env: Mapping[str, str],
    path_first: Iterable[str] = (),
    defaults: Mapping[str, str] | None = None,
    unset: Iterable[str] = (),
    base: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    result = {**(defaults or {}), **base}
    for name in unset:
        result.pop(name, None)
    # Windows ignores the case of names, and Python reports them in capitals.
    result.update({name.upper() if os.name == "nt" else name: value for name, value in env.items()})
    result["PATH"] = os.pathsep.join([*path_first, result.get("PATH", os.defpath)])
    return result

"""What the controller remembers between commands. Losing any of it only costs time."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any


def load(kind: str, key: str) -> Any:
    try:
        return json.loads(_path(kind, key).read_bytes())
    except (OSError, ValueError):
        return None


def store(kind: str, key: str, data: Any) -> None:
    path = _path(kind, key)
    draft = path.with_suffix(f".{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        draft.write_text(json.dumps(data))
        draft.replace(path)


def home() -> Path:
    return Path(os.environ.get("DDPCTL_HOME") or Path.home() / ".ddpctl").absolute()


def _path(kind: str, key: str) -> Path:
    return home() / "cache" / f"{kind}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:20]}.json"

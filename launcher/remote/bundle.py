"""The code that is shipped to hosts, named by its hash."""

import functools
import hashlib
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

PACKAGE = Path(__file__).parent.parent
SHIPPED = ("bridge", "contract", "host", "serve")
RUNNER = "run.py"
_KINDS = (".py", ".html", ".css", ".js")  # the last three are the server's page

# `python run.py MODULE ARG...`. It starts sooner than runpy does, and needs no PYTHONPATH for ranks to inherit.
_RUNNER_SOURCE = b"""\
import importlib, os, sys
if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    name = sys.argv.pop(1)
    module = importlib.import_module(name)
    if hasattr(module, "__path__"):
        import runpy
        runpy.run_module(name, run_name="__main__")
    else:
        module.main()
"""


T = TypeVar("T")


def _once(make: Callable[[], T]) -> Callable[[], T]:
    """Every host's thread asks at the same moment, and `functools.cache` alone would let each do the work."""
    cached, lock = functools.cache(make), threading.Lock()

    def get() -> T:
        with lock:
            return cached()

    return get


@_once
def _files() -> dict[str, bytes]:
    found = ((folder, names) for top in SHIPPED for folder, _, names in os.walk(PACKAGE / top))
    paths = sorted(os.path.join(folder, name) for folder, names in found for name in names if name.endswith(_KINDS))
    start = len(str(PACKAGE))
    files = {"launcher" + path[start:].replace(os.sep, "/"): Path(path).read_bytes() for path in paths}
    return {RUNNER: _RUNNER_SOURCE, "launcher/__init__.py": b"", **files}


@_once
def digest() -> str:
    hashed = hashlib.sha256()
    for name, content in _files().items():
        hashed.update(b"%b %d\n%b" % (name.encode(), len(content), content))
    return hashed.hexdigest()[:20]


@_once
def archive() -> bytes:
    """A zip file. It holds no times, so equal code gives equal bytes."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in _files().items():
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()

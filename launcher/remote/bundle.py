"""The code that is shipped to hosts, named by its hash."""

import functools
import hashlib
import io
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
SHIPPED = ("contract", "host", "serve")
RUNNER = "run.py"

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


@functools.cache
def _files() -> dict[str, bytes]:
    paths = sorted(path for folder in SHIPPED for path in (PACKAGE / folder).rglob("*.py"))
    files = {f"launcher/{path.relative_to(PACKAGE).as_posix()}": path.read_bytes() for path in paths}
    return {RUNNER: _RUNNER_SOURCE, "launcher/__init__.py": b"", **files}


@functools.cache
def digest() -> str:
    hashed = hashlib.sha256()
    for name, content in _files().items():
        hashed.update(b"%b %d\n%b" % (name.encode(), len(content), content))
    return hashed.hexdigest()[:20]


@functools.cache
def archive() -> bytes:
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in _files().items():
            zipped.writestr(name, content)
    return buffer.getvalue()

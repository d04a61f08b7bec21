"""Loads `launcher/bridge` into a rank, once the script has imported torch."""

from __future__ import annotations

import os
import sys

from . import HOOK_FOLDER, after_import

PACKAGE = "_ddpctl_bridge"  # the script may have a `launcher` of its own


def install() -> None:
    after_import("torch", _load)


def _load(torch: object) -> None:
    import importlib.util

    path = os.path.join(os.path.dirname(os.path.dirname(HOOK_FOLDER)), "bridge", "__init__.py")
    spec = importlib.util.spec_from_file_location(PACKAGE, path)
    assert spec
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(PACKAGE + ".install").install()

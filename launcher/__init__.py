"""Make any machines that you can reach by ssh one PyTorch cluster. docs/api.md describes the names below."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused, Unreachable
    from launcher.contract.events import Event, Lines, Note, Progress
    from launcher.contract.status import (
        Cause,
        Checkup,
        HostStatus,
        Master,
        Measurement,
        RankStatus,
        RunStatus,
        StackGroup,
        Stopped,
    )
    from launcher.ops.cluster import Cluster

__version__ = "0.1.0"
__all__ = [
    "Cause",
    "Checkup",
    "Cluster",
    "ConfigError",
    "DdpctlError",
    "Event",
    "Finding",
    "HostStatus",
    "Lines",
    "Master",
    "Measurement",
    "Note",
    "Progress",
    "RankStatus",
    "Refused",
    "RunStatus",
    "StackGroup",
    "Stopped",
    "Unreachable",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `ddpctl --help` loads none of it.
    if name in __all__:
        for home in ("contract.errors", "contract.events", "contract.status", "ops.cluster"):
            module = importlib.import_module(f"launcher.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")

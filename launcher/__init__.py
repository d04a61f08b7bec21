"""Make any machines that you can reach by ssh one PyTorch cluster. docs/api.md describes the names below."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.contract.errors import ConfigError, DdpctlError, Finding, Refused, Unreachable
    from launcher.contract.events import Event, Lines, Note, Progress
    from launcher.contract.prompter import Prompter
    from launcher.contract.queue import GpuProcess
    from launcher.contract.results import CommandOutput, Executed, Forwarded, HostsFile, Pulled, Pushed, RunRecord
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
        TrialStatus,
    )
    from launcher.contract.top import GpuLoad, HostLoad, Top, Waiting
    from launcher.ops.api.chat import Chat
    from launcher.ops.cluster import Cluster
    from launcher.ops.runs.debugger import Debugger

__version__ = "0.1.0"
__all__ = [
    "Cause",
    "Chat",
    "Checkup",
    "Cluster",
    "CommandOutput",
    "ConfigError",
    "DdpctlError",
    "Debugger",
    "Event",
    "Executed",
    "Finding",
    "Forwarded",
    "GpuLoad",
    "GpuProcess",
    "HostLoad",
    "HostStatus",
    "HostsFile",
    "Lines",
    "Master",
    "Measurement",
    "Note",
    "Progress",
    "Prompter",
    "Pulled",
    "Pushed",
    "RankStatus",
    "Refused",
    "RunRecord",
    "RunStatus",
    "StackGroup",
    "Stopped",
    "Top",
    "TrialStatus",
    "Unreachable",
    "Waiting",
]
_HOMES = (
    "contract.errors",
    "contract.events",
    "contract.prompter",
    "contract.results",
    "contract.status",
    "contract.top",
    "ops.cluster",
    "ops.api.chat",
    "ops.runs.debugger",
)


def __getattr__(name: str) -> Any:
    # On first use, so that `ddpctl --help` loads none of it.
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"launcher.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'launcher' has no attribute {name!r}")

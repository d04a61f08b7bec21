"""The `[kubernetes]` table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Kubernetes:
    """The table's settings, with `[defaults]` folded in as for a `Host`."""

    image: str
    nodes: int = 1
    test_nodes: int = 2  # for `ddpctl test`, which only --nodes changes
    gpus: int = 0  # per node
    namespace: str | None = None  # None: the context's own
    context: str | None = None
    shm: str = "16Gi"
    code: Literal["ship", "image"] = "ship"
    start_timeout: float = 1800.0
    gpu_resource: str = "nvidia.com/gpu"
    image_pull_secrets: tuple[str, ...] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[Mapping[str, Any], ...] = ()
    volumes: tuple[Mapping[str, Any], ...] = ()
    resources: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    pod: Mapping[str, Any] = field(default_factory=dict)
    python: str | None = None
    workdir: str | None = None
    procs: int | None = None
    network: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def ranks_per_node(self) -> int:
        return self.procs or self.gpus or 1

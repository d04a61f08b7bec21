"""The names and labels by which ddpctl finds its objects again."""

import re
import zlib
from typing import Any

Object = dict[str, Any]

CONTAINER = "main"
INDEX = "batch.kubernetes.io/job-completion-index"
JOB_UID = "batch.kubernetes.io/controller-uid"
JOB_LABEL = "ddpctl/job"


def object_name(job: str) -> str:
    """A DNS label, with room for the suffixes of pods and of the smoke test. Unlike jobs get unlike names."""
    if re.fullmatch(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", job):
        return job
    stem = re.sub(r"[^a-z0-9]+", "-", job.lower()).lstrip("0123456789-")[:31].rstrip("-")
    return f"{stem or 'job'}-{zlib.crc32(job.encode()):08x}"


def smoke_name(name: str) -> str:
    return f"{name}-ddpctl-test"


def secret_name(name: str) -> str:
    return f"{name}-ddpctl"


def labels(name: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "ddpctl", JOB_LABEL: name}


def selector(*names: str) -> str:
    return f"app.kubernetes.io/managed-by=ddpctl,{JOB_LABEL} in ({','.join(names)})"

"""The `[kubernetes]` table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kubernetes:
    image: str

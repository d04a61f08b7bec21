"""Dialling other hosts' agents."""

from __future__ import annotations

from typing import Any

from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data
from launcher.host.probes import reach_all
from launcher.host.session import Session


def dial(session: Session, dials: list[dict[str, Any]], hasty: bool = False) -> list[Reach]:
    return reach_all([from_data(Dial, item) for item in dials], hasty=hasty)

"""The hub's part in sharing files: it introduces the hosts, and calls a round before each attempt and at the end."""

from __future__ import annotations

from collections.abc import Mapping

from launcher.contract.history import Verdict
from launcher.contract.orders import Report
from launcher.contract.sharing import ShareOrder


def share_order(reports: Mapping[str, Report], occasion: str | None, *, succeeded: bool = False) -> ShareOrder:
    """A round's name follows from its occasion and its supervisors, so a new hub or a new host makes a new round."""
    peers = {host: report.share for host, report in reports.items() if report.share}
    has_all = len(peers) == len(reports)  # a supervisor's very first report is empty
    name = f"{occasion} {sum(peer.identity for peer in peers.values())}" if occasion and has_all else ""
    return ShareOrder(peers, name, succeeded)


def is_over(order: ShareOrder) -> bool:
    return bool(order.round) and all(peer.done == order.round for peer in order.peers.values())


def failure_in(order: ShareOrder) -> Verdict | None:
    failed = ((host, peer.error) for host, peer in order.peers.items() if order.round and peer.done == order.round)
    return next((Verdict("failed", "files", host, error) for host, error in failed if error), None)

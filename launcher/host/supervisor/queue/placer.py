"""Where a queued run or a trial goes. It does no I/O and reads no clock: offers and times go in, and calls come out."""

from __future__ import annotations

import heapq
from collections.abc import Mapping

from launcher.contract import wording
from launcher.contract.history import VANISHED, Verdict
from launcher.contract.queue import Request
from launcher.host.supervisor.queue.messages import Booking, Call, Offer, TrialEnd

JOIN_WAIT = 5.0  # for every host's first offer, before the others' are enough
SPLIT_WAIT = 0.5  # for an offer that needs fewer hosts, since hosts notice a change at different times
RETRY_WAIT = 0.2  # after a refusal
REDIAL_WAIT = 5.0
NO_WAIT_LIMIT = 5.0  # how long a run without --wait tries, since a ticket ahead of it may be about to leave


def fewest_hosts(free: Mapping[str, int], wanted: int) -> dict[str, int] | None:
    """Shares `wanted` units among as few hosts as can be. The last share goes where it leaves the least over."""
    left, shares = dict(free), {}
    if sum(left.values()) < wanted:
        return None
    while wanted:
        enough = [host for host in left if left[host] >= wanted]
        host = min(enough, key=left.__getitem__) if enough else max(left, key=left.__getitem__)
        shares[host] = min(wanted, left.pop(host))
        wanted -= shares[host]
    return {host: shares[host] for host in free if host in shares}


class Placer:
    """Books one placement at a time on each host. A trial is on one host, and a run on as many as it needs."""

    def __init__(self, request: Request, timeout: float, now: float) -> None:
        self._request, self._timeout, self._began = request, timeout, now
        self._heard = dict.fromkeys(request.candidates, now)
        self._offers: dict[str, Offer] = {}
        self._hung_up: dict[str, float] = {}
        self._lost: dict[str, Verdict] = {}
        self._pending = list(range(request.trials))  # a heap
        self._open: dict[str, Booking] = {}  # by host
        self._bookings = 0
        self._retry_at = now
        self._split_since: float | None = None
        self._queued_since: float | None = None
        self.placed: Booking | None = None  # of a run
        self.hosts_of: dict[int, str] = {}  # by trial
        self.verdict: Verdict | None = None

    @property
    def busy(self) -> bool:
        """Whether time alone may soon change a call."""
        has_free = any(offer.free for offer in self._offers.values())
        return bool(self._hung_up or (self._pending and (has_free or self._queued_since is None)))

    def ends(self) -> list[TrialEnd]:
        return sorted(end for offer in self._offers.values() for end in offer.ends or ())

    def hear(self, host: str, offer: Offer, now: float) -> None:
        if host in self._heard:
            self._heard[host], self._offers[host] = now, offer
            self._hung_up.pop(host, None)

    def hung_up(self, host: str, now: float) -> None:
        if host in self._heard:
            self._hung_up.setdefault(host, now)

    def call(self, host: str) -> Call:
        if self.placed:
            return Call(self.placed, closed=True)
        verdict = self.verdict or self._lost.get(host)
        if verdict:
            return Call(closed=True, verdict=verdict)
        return Call(self._open.get(host), self._queued_since is not None, self._is_closed())

    def advance(self, now: float) -> None:
        if self.verdict or self.placed:
            return
        if any(offer.stop for offer in self._offers.values()):
            self.verdict = Verdict("stopped")
            return
        self._drop_the_lost(now)
        for booking in {booking.number: booking for booking in self._open.values()}.values():
            self._follow(booking, now)
        if self._pending and not self._fits():
            self.verdict = list(self._lost.values())[-1]
        elif self._pending:
            self._book(now)
        elif not self._open and not self.placed:
            self.verdict = self._sweep_verdict()

    def _is_closed(self) -> bool:
        return not self._pending and all(booking.firm for booking in self._open.values())

    def _drop_the_lost(self, now: float) -> None:
        for host, heard in list(self._heard.items()):
            vanished = now - self._hung_up.get(host, now) > REDIAL_WAIT
            if vanished or now - heard > self._timeout:
                detail = VANISHED if vanished else f"it was silent for more than {wording.duration(self._timeout)}"
                self._lost[host] = Verdict("failed", "lost", host, detail)
                del self._heard[host]
                self._hung_up.pop(host, None)

    def _follow(self, booking: Booking, now: float) -> None:
        offers = {host: self._offers[host] for host in booking.shares}
        answers = {
            "lost" if host in self._lost else offer.answer if offer.booking == booking.number else "none"
            for host, offer in offers.items()
        }
        if booking.firm:
            # A trial whose host is lost may have started, so it is not placed again.
            if answers <= {"started", "lost"}:
                self._close(booking)
        elif answers & {"refused", "lost"}:
            self._close(booking)
            heapq.heappush(self._pending, booking.trial)
            self._retry_at = now + RETRY_WAIT
        elif answers == {"held"}:
            firm = booking._replace(ports={host: offer.ports for host, offer in offers.items()})
            self._open.update(dict.fromkeys(firm.shares, firm))
            self.hosts_of[firm.trial] = next(iter(firm.shares))
            self.placed = None if self._request.sweep else firm

    def _close(self, booking: Booking) -> None:
        for host in booking.shares:
            del self._open[host]

    def _fits(self) -> bool:
        sizes = [self._request.candidates[host].units for host in self._heard]
        return (max(sizes, default=0) if self._request.sweep else sum(sizes)) >= self._request.gpus

    def _book(self, now: float) -> None:
        all_have_offered = self._offers.keys() >= self._heard.keys()
        if not all_have_offered and now - self._began < JOIN_WAIT:
            return
        while self._pending and (shares := self._choose()):
            if now < self._retry_at or self._may_get_closer(shares, now):
                break
            if self._request.keeps_all_hosts:
                shares |= {
                    host: 0 for host in self._heard if host in self._offers and host not in shares | self._hung_up
                }
            booking = Booking(self._bookings, heapq.heappop(self._pending), shares)
            self._bookings += 1
            self._open.update(dict.fromkeys(shares, booking))
        else:
            self._split_since = None
            if self._pending and self._queued_since is None:
                self._queued_since = now
        if self._pending and not self._request.wait and now - self._began > JOIN_WAIT + NO_WAIT_LIMIT:
            self.verdict = Verdict("failed", "queue", detail="another run took the free GPUs first")

    def _choose(self) -> dict[str, int] | None:
        usable = [host for host in self._heard if host in self._offers]
        free = {host: self._offers[host].free for host in usable if host not in self._open | self._hung_up}
        shares = fewest_hosts(free, self._request.gpus)
        return None if shares and self._request.sweep and len(shares) > 1 else shares

    def _may_get_closer(self, shares: Mapping[str, int], now: float) -> bool:
        sizes = {host: self._request.candidates[host].units for host in self._heard}
        if len(shares) == len(fewest_hosts(sizes, self._request.gpus) or ()):
            return False
        if self._split_since is None:
            self._split_since = now
        return now - self._split_since < SPLIT_WAIT

    def _sweep_verdict(self) -> Verdict | None:
        if any(host not in self._offers or self._offers[host].ends is None for host in self._heard):
            return None
        failed = self._request.trials - sum(end.state == "succeeded" for end in self.ends())
        detail = f"{failed} of {wording.counted(self._request.trials, 'trial')} failed"
        return Verdict("failed", "trials", detail=detail) if failed else Verdict("succeeded")

"""One host's side of the queue: whose turn it is, and the answer to a booking. It does no I/O of its own.

A unit goes to the earliest ticket that may use it, even if that run must wait for more. So smaller runs cannot starve a
large one, and the earliest ticket of all is first on every one of its hosts.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from launcher.contract.queue import GpuClaim
from launcher.host.supervisor.queue.messages import Booking, Call, Offer


class Hold(Protocol):
    @property
    def name(self) -> str: ...

    def close(self) -> None: ...


class Board(Protocol):
    """A host's claims, as `Claims` has them."""

    def post(self, claim: GpuClaim) -> Hold: ...

    def listed(self) -> dict[str, GpuClaim]: ...

    def is_live(self, name: str) -> bool: ...


class Machine(Protocol):
    def used(self, claimed: Collection[str], *, to_book: bool) -> Collection[int]:
        """Lists the units that any process uses.

        An earlier answer will do for a while, unless `claimed` has changed or the units are about to be booked.
        """

    def free_ports(self, count: int) -> tuple[int, ...]: ...


class Grant(NamedTuple):
    """The units of a firm booking. Whoever gets this closes `hold`."""

    booking: Booking
    units: tuple[int, ...]
    hold: Hold


class Applicant:
    def __init__(self, host: str, wish: GpuClaim, board: Board, machine: Machine) -> None:
        """Joins the queue. `wish` has the ticket, and the units that the run may use."""
        self._host, self._wish, self._board, self._machine = host, wish, board, machine
        self._place: Hold | None = board.post(wish)
        self._grant: Grant | None = None
        self._offer = Offer()
        self._claims: dict[str, GpuClaim] = {}
        self._earlier: list[str] = []  # the claims with an earlier ticket for the same units
        self._held: list[str] = []
        self.ahead = 0  # tickets

    def offer(self) -> Offer:
        return self._offer._replace(free=len(self._free()) if self._place else 0)

    def obey(self, call: Call) -> Grant | None:
        """Holds or releases units as the call says. Returns them once their booking is firm."""
        booking, granted = call.booking, None
        if self._grant and not (booking and booking.number == self._grant.booking.number):
            self._release()
        if booking and self._grant and booking.firm:
            granted, self._grant = self._grant._replace(booking=booking), None
            self._offer = Offer(booking=booking.number, answer="started")
        elif booking and booking.number > self._offer.booking and self._host in booking.shares and not booking.firm:
            self._offer = self._hold(booking)
        if call.closed:
            self.leave()
        return granted

    def leave(self) -> None:
        self._release()
        if self._place:
            self._place.close()
            self._place = None

    def _release(self) -> None:
        if self._grant:
            self._grant.hold.close()
            self._grant = None

    def _hold(self, booking: Booking) -> Offer:
        refusal, share = Offer(booking=booking.number, answer="refused"), booking.shares[self._host]
        units = tuple(self._free(to_book=True)[:share]) if self._place else ()
        if len(units) < share:
            return refusal
        try:
            ports = self._machine.free_ports(2 + max(share, 1))
            hold = self._board.post(GpuClaim(self._wish.job, self._wish.run, units))
        except OSError:  # another user may have filled the folder's disk
            return refusal
        # Of two runs that post at once, at least one sees the other. A claim that passes from a sweep to its trial
        # can hide from one look, but not from two.
        if self._is_contested(hold, units) or self._is_contested(hold, units):
            hold.close()
            return refusal
        self._grant = Grant(booking, units, hold)
        return Offer(booking=booking.number, answer="held", ports=ports)

    def _is_contested(self, own: Hold, units: Sequence[int]) -> bool:
        return any(
            name != own.name and claim.ticket is None and set(claim.units) & set(units) and self._board.is_live(name)
            for name, claim in self._board.listed().items()
        )

    def _free(self, *, to_book: bool = False) -> list[int]:
        """Checks as few locks as it can, because every waiting run does this again and again."""
        claims, units = self._board.listed(), set(self._wish.units)
        if claims is not self._claims:
            self._find_rivals(claims)
        for name in itertools.chain(self._earlier, self._held):
            if not units.isdisjoint(claims[name].units) and self._board.is_live(name):
                units.difference_update(claims[name].units)
            if not units:
                return []
        units.difference_update(self._machine.used(self._held, to_book=to_book))
        return [unit for unit in self._wish.units if unit in units]

    def _find_rivals(self, claims: dict[str, GpuClaim]) -> None:
        ticket, units = self._wish.ticket, set(self._wish.units)
        assert ticket
        rivals = {name: claim for name, claim in claims.items() if not units.isdisjoint(claim.units)}
        self._earlier = [name for name, claim in rivals.items() if claim.ticket and claim.ticket < ticket]
        self._held = [name for name, claim in rivals.items() if claim.ticket is None]
        self._claims, self.ahead = claims, len(self._earlier)

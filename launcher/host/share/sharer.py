"""The supervisor's thread that keeps this host's shared files in step with the others', on the hub's orders."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Callable

from launcher.contract import wording
from launcher.contract.errors import DdpctlError, Finding, Refused
from launcher.contract.orders import CUT_SLACK
from launcher.contract.plan import Plan
from launcher.contract.sharing import ShareOrder, ShareReport
from launcher.contract.status import Endpoint
from launcher.host.net.sockets import Connect
from launcher.host.share.exchange import Fetcher, Offer
from launcher.host.share.pace import Pace, cpu_time
from launcher.host.share.resolve import Moment, resolve
from launcher.host.share.store import Step, Store
from launcher.host.share.update import Overtaken, plan_steps, update
from launcher.host.share.versions import Listing, Version
from launcher.host.share.watcher import Watcher
from launcher.host.system.base import System
from launcher.host.transfer.checkpoints import checkpoints_in
from launcher.host.transfer.draft import Damaged, aside_folder
from launcher.host.transfer.peers import PeerError, PeerServer

LOOK_EVERY = 0.4
RESOLVE_EVERY = 10.0  # even if no listing changes, since a save that looks incomplete is held only for so long
IDLE_SHARE = 0.02  # of one core, for looking at many files
CLOSE_WAIT = 5.0


class Sharer:
    def __init__(
        self,
        plan: Plan,
        system: System,
        hub_time: Callable[[], float],
        say: Callable[[str], None],
        wake: Callable[[], None],
        dial: Connect | None = None,
    ) -> None:
        """`dial` reaches another host by its name, through the bridge. This one then listens only on loopback."""
        own, known_as = ("127.0.0.1", plan.host.name) if dial else (plan.host.address, plan.host.address)
        self._plan, self._system, self._hub_time, self._say, self._wake = plan, system, hub_time, say, wake
        self._timeout = plan.run.policy.peer_timeout + CUT_SLACK
        self._order: ShareOrder | None = None
        self._is_running = self._is_closed = False
        self._woken = threading.Event()
        pace = Pace(lambda: self._is_running)
        self._offer = Offer(pace)
        self._fetcher = Fetcher(plan.run.token, self._timeout, pace, dial)
        self._server = PeerServer(own, plan.run.token, self._timeout, self._offer.answer)
        self._watcher: Watcher | None = None
        self._listings: dict[str, tuple[tuple[int, int], Listing]] = {}
        self._resolved: tuple[object, float] = (None, 0.0)
        self._stuck: tuple[object, float] = (None, 0.0)
        self._said: set[str] = set()
        self._last_round: float | None = None  # when it ended
        self._failed_before = False  # at the last try
        self.report = ShareReport(Endpoint(known_as, self._server.port), int.from_bytes(os.urandom(6), "big"))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def follow(self, order: ShareOrder | None, *, is_running: bool) -> None:
        before, self._order, self._is_running = self._order, order, is_running
        if order != before:
            if _occasion(before) != _occasion(order):
                self._fetcher.interrupt()
            self._woken.set()

    def close(self) -> None:
        """Records what the ranks left, for the next run to judge."""
        self._is_closed, self._is_running = True, False
        self._server.close()
        self._fetcher.interrupt()
        self._woken.set()
        self._thread.join(CLOSE_WAIT)
        if self._watcher and self._offer.store and not self._thread.is_alive():
            with contextlib.suppress(OSError, DdpctlError):
                self._watcher.look(is_running=False, is_final=True)
                self._offer.store.in_use = False
                self._offer.store.save()

    def _run(self) -> None:
        while not self._is_closed:
            order, began, fetched = self._order, cpu_time(), self._fetcher.bytes
            if order and not (order.round and order.round == self.report.done):
                self._try(order)
            is_idle = not (order and order.round) and fetched == self._fetcher.bytes
            rest = min((cpu_time() - began) / IDLE_SHARE, RESOLVE_EVERY) if is_idle else 0.0
            self._woken.wait(max(LOOK_EVERY, rest))
            self._woken.clear()

    def _try(self, order: ShareOrder) -> None:
        try:
            self._work(order)
        except (PeerError, Damaged, Overtaken) as error:
            progress = (order.round, self._fetcher.bytes)
            if self._stuck[0] != progress:
                self._stuck = progress, time.monotonic()
            # A host that is lost is the hub's to report, and it does so sooner.
            elif time.monotonic() - self._stuck[1] > 2 * self._timeout:
                self._fail(order, f"it cannot fetch from another host: {error}")
        except (OSError, DdpctlError) as error:
            self._fail(order, error.findings[0].message if isinstance(error, DdpctlError) else str(error))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            self._fail(order, f"ddpctl failed: {error!r}")
        else:
            self._stuck, self._failed_before = (None, 0.0), False
        finally:
            self._fetcher.hang_up()

    def _fail(self, order: ShareOrder, reason: str) -> None:
        """While ranks run, one failure is not told: Windows denies access to a file that the job is just deleting."""
        kind = "".join(letter for letter in reason if not letter.isdigit())
        is_lasting, self._failed_before = self._failed_before or bool(order.round), True
        if is_lasting and kind not in self._said:
            self._said.add(kind)
            self._say(f"the shared files are not up to date on this host: {reason}")
        if order.round:
            self._tell(done=order.round, error=reason)

    def _work(self, order: ShareOrder) -> None:
        store, watcher = self._open()
        watcher.look(is_running=self._is_running, is_final=bool(order.round))
        listings = self._gather(order, self._publish(watcher, order))
        if listings is None:
            return
        state = (order, self.report.listing)
        if not order.round and self._resolved[0] == state and time.monotonic() < self._resolved[1] + RESOLVE_EVERY:
            return
        writers = {host for host, procs in self._plan.run.procs.items() if procs}
        moment, all_here = self._moment(order), writers <= listings.keys()
        resolution = resolve(list(listings.values()), moment, self._hub_time(), len(writers), all_here=all_here)
        aside = aside_folder(store.workdir) if order.round else None
        planned = [step for step in plan_steps(store, resolution, aside) if not watcher.is_changing(step.name)]

        def stage(name: str, version: Version) -> None:
            if self._is_closed or not self._order or self._order.round != order.round:
                raise Overtaken("the hub gave another order")
            if problem := self._system.name_problem(name):
                raise Refused(Finding(f"{name} cannot exist here: {problem}"))
            holders = [
                host
                for host, each in listings.items()
                if name in each.versions and each.versions[name].id == version.id
            ]
            self._fetcher.stage(store, name, version, order.peers[holders[self.report.identity % len(holders)]].where)

        own = ((name, held.version.id) for name, held in store.files.items())
        reasons = [resolution.rejected[key] for key in own if key in resolution.rejected]
        steps = update(store, resolution, planned, stage)
        self._publish(watcher, order)
        self._resolved = state, time.monotonic()
        if order.round:
            if not order.succeeded:
                store.remove_empty_saves()
            self._describe(steps, reasons)
            self._warn_of_saves_elsewhere(store)
            self._tell(done=order.round, error=None)

    def _open(self) -> tuple[Store, Watcher]:
        """This waits for the hub's first order, which brings its clock."""
        if not (self._offer.store and self._watcher):
            run, host = self._plan.run, self._plan.host
            store = Store(host.workdir, run.policy.shared, f"{run.job} {host.name}")
            watcher = Watcher(store, self._system, self._hub_time)
            watcher.begin()
            self._offer.store, self._watcher = store, watcher
        return self._offer.store, self._watcher

    def _moment(self, order: ShareOrder) -> Moment:
        if order.round:
            return "succeeded" if order.succeeded else "interrupted"
        return "running" if self._is_running else "halted"

    def _publish(self, watcher: Watcher, order: ShareOrder) -> Listing:
        listing = watcher.listing(order.round)
        if listing != self._offer.listing:
            self._offer.listing = listing
            self.report = self.report._replace(listing=self.report.listing + 1)
            self._wake()
        return listing

    def _gather(self, order: ShareOrder, own: Listing) -> dict[str, Listing] | None:
        """Returns every host's listing, or None while some host has not yet made one for this round."""
        listings = {self._plan.host.name: own}
        for host, peer in order.peers.items():
            if host not in listings:
                listing = self._listing_of(host, peer)
                if not listing or listing.round != order.round:
                    if peer.error and order.round and peer.done == order.round:
                        raise Refused(Finding(f"{host} could not list its own"))
                    return None
                listings[host] = listing
        return listings

    def _listing_of(self, host: str, peer: ShareReport) -> Listing | None:
        key = (peer.identity, peer.listing)
        if host not in self._listings or self._listings[host][0] != key:
            if not peer.listing or not (listing := self._fetcher.listing(peer.where)):
                return None
            self._listings[host] = key, listing
        return self._listings[host][1]

    def _describe(self, steps: list[Step], reasons: list[str]) -> None:
        if moved := [step for step in steps if step.aside]:
            why = f"a save was cut short ({reasons[0]})" if reasons else "another host's version was chosen"
            self._say(f"{why}: moved {wording.some(sorted(step.name for step in moved))} to {moved[0].aside}")
        if sizes := [step.version.size for step in steps if step.version and step.version.exists]:
            self._say(f"got {wording.counted(len(sizes), 'shared file')} ({wording.size(sum(sizes))}) from other hosts")

    def _warn_of_saves_elsewhere(self, store: Store) -> None:
        """A mistyped path would otherwise share nothing, in silence."""
        since, self._last_round = self._last_round, time.time()
        if since and not store.files and (saved := sorted(checkpoints_in(store.workdir, since))):
            paths = wording.some([f'"{path}"' for path in store.paths])
            self._say(
                f"warning: other hosts will not get {wording.some(saved)}, because the job shares only {paths},"
                " where it has saved nothing: check `shared` or --share"
            )

    def _tell(self, *, done: str, error: str | None) -> None:
        self.report = self.report._replace(done=done, error=error and error[:120])
        self._wake()


def _occasion(order: ShareOrder | None) -> object:
    """When this changes, a request that is under way may be to a host that was lost, and would never be answered."""
    return order and (order.round, {peer.identity for peer in order.peers.values()})

"""Reading a run's logs from all of its hosts, by cursor, so that a new connection goes on where the old one ended."""

import heapq
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Unreachable, merge_errors
from launcher.contract.events import Lines
from launcher.contract.history import Ordered, View
from launcher.diagnose.queued import as_placed
from launcher.diagnose.summary import Seen
from launcher.host.agent.calls import logs as host_logs
from launcher.host.runs.lines import REDRAWN
from launcher.ops.context import Context
from launcher.ops.outcomes import split
from launcher.ops.runs.status import look

RETRY_PAUSE = 1.0
LAST_TRIES = 2  # to reach a host, once the run has ended on the others


@dataclass(frozen=True)
class _Batch:
    lines: list[tuple[Lines, int]]  # each with the cursor after it
    more: bool
    view: View | None


@dataclass
class Reader:
    context: Context
    run: str
    hosts: Sequence[Host]
    only: str | None = None
    cursors: dict[str, dict[str, int]] = field(default_factory=dict)
    seen: dict[str, View | DdpctlError | None] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of the hosts in the run, where they were spelled otherwise
    _seen_at: dict[str, float] = field(default_factory=dict)
    _logged_orders: dict[str, tuple[Ordered, ...]] = field(default_factory=dict)

    def backlog(self) -> Iterator[Lines]:
        """Read what has been written so far, in time order. A host that drops out leaves its error in `seen`."""

        def from_host(host: Host) -> Iterator[tuple[Lines, int]]:
            batch = first[host.name]
            try:
                while not isinstance(batch, DdpctlError):
                    yield from batch.lines
                    if not batch.more:
                        return
                    batch = self._read(host, name, None)
                raise batch
            except DdpctlError as error:
                self.seen[host.name] = error

        name = os.urandom(4).hex()
        hosts = [host for host in self.hosts if not self._has_failed(host.name)]
        first = self.context.fleet.attempt(lambda host, agent: self._read(host, name, None), hosts)
        for lines, cursor in heapq.merge(*map(from_host, hosts), key=lambda item: item[0].time):
            yield self._take(lines, cursor)

    def follow(self) -> Iterator[Lines | None]:
        """Yield lines as they come, until the run ends. None means that `seen` has changed, or that time has passed."""
        arrivals: queue.Queue[tuple[str, _Batch | BaseException]] = queue.Queue(maxsize=8)
        leaving = threading.Event()
        for host in self.hosts:
            threading.Thread(target=self._poll, args=(host, arrivals, leaving), daemon=True).start()
        waiting = {host.name for host in self.hosts}
        tries_left = dict.fromkeys(waiting, LAST_TRIES)
        try:
            while any(tries_left[name] > 0 for name in waiting):
                try:
                    name, arrival = arrivals.get(timeout=0.25)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(arrival, _Batch):
                    yield from (self._take(lines, cursor) for lines, cursor in arrival.lines)
                    if arrival.view:
                        self._see(name, arrival.view)
                        if arrival.view.alive:
                            waiting.add(name)
                        else:
                            waiting.discard(name)
                elif isinstance(arrival, DdpctlError):
                    self._miss(name, arrival)
                    if not isinstance(arrival, Unreachable):
                        tries_left[name] = 0
                    elif self._has_ended():
                        tries_left[name] -= 1
                else:
                    raise arrival
                if arrivals.empty():
                    yield None
        finally:
            leaving.set()

    def seen_now(self) -> Seen:
        now = time.monotonic()
        return {
            name: view._replace(now=view.now + now - self._seen_at.get(name, now)) if isinstance(view, View) else view
            for name, view in self.seen.items()
        }

    def errors(self) -> list[DdpctlError]:
        return [error for host in self.hosts if isinstance(error := self.seen.get(host.name), DdpctlError)]

    def _has_failed(self, name: str) -> bool:
        return isinstance(self.seen.get(name), DdpctlError)

    def _has_ended(self) -> bool:
        """Whether the run is over on all the hosts that answer."""
        views = split(as_placed(self.seen)).answers.values()
        return bool(views) and not any(view.alive for view in views)

    def _see(self, name: str, view: View) -> None:
        if self._has_failed(name):
            self.context.note(f"{name}: connected again")
        self.seen[name], self._seen_at[name] = view, time.monotonic()
        for order in view.history.orders:
            if order not in self._logged_orders.get(name, ()):
                logging.getLogger(__name__).debug("%s: hub order: %s", name, order)
        self._logged_orders[name] = view.history.orders

    def _miss(self, name: str, error: DdpctlError) -> None:
        if not self._has_failed(name):
            message = f"{error.findings[0].message}; the job is left alone while ddpctl tries again"
            self.context.listener(Finding(message, None, (name,), "warning"))
        self.seen[name] = error

    def _take(self, lines: Lines, cursor: int) -> Lines:
        self.cursors.setdefault(lines.host, {})[lines.source] = cursor
        return lines

    def _poll(
        self, host: Host, arrivals: "queue.Queue[tuple[str, _Batch | BaseException]]", leaving: threading.Event
    ) -> None:
        # This runs ahead of what has been shown, so it keeps cursors of its own.
        cursors, name = dict(self.cursors.get(host.name, {})), os.urandom(4).hex()
        pause = min(0.01 + 0.002 * len(self.hosts), 0.25)
        while not leaving.is_set():
            arrival: _Batch | BaseException
            try:
                arrival = self._read(host, name, pause, cursors)
                cursors.update((lines.source, cursor) for lines, cursor in arrival.lines)
                if not arrival.lines and not arrival.view:
                    continue
            except BaseException as error:
                arrival = error
            while not leaving.is_set():
                try:
                    arrivals.put((host.name, arrival), timeout=0.5)
                    break
                except queue.Full:
                    pass
            if not isinstance(arrival, _Batch):
                leaving.wait(RETRY_PAUSE)
            elif arrival.view and not arrival.view.alive and not arrival.view.plan.policy.takes_hosts_back:
                return

    def _read(self, host: Host, name: str, pause: float | None, cursors: dict[str, int] | None = None) -> _Batch:
        batch = self.context.fleet.agent(host).call(
            host_logs.read,
            reader=name,
            job=self.context.job,
            host=self.names.get(host.name, host.name),
            run=self.run,
            cursors=dict(self.cursors.get(host.name, {})) if cursors is None else cursors,
            only=self.only,
            pause=pause,
        )
        found = []
        for chunk in batch.chunks:
            text = chunk.body.decode("utf-8", "backslashreplace") or _dropped(chunk.lines)
            found += _pieces(Lines(host.name, chunk.source, text, chunk.time), chunk.first + chunk.lines)
        return _Batch(found, batch.more, batch.view)


def _pieces(lines: Lines, end: int) -> list[tuple[Lines, int]]:
    """Gives each state of a redrawn line a block of its own. `end`, and each block's number, is the cursor after it."""
    mark = REDRAWN.decode()
    if mark not in lines.text:
        return [(lines, end)]
    pieces, cursor = [], end - lines.text.count("\n")
    for text in filter(None, re.split(f"(?m)^(.*{mark})", lines.text)):
        cursor += text.count("\n")
        pieces.append((lines._replace(text=text.replace(mark, "\n"), redrawn=text.endswith(mark)), cursor))
    return pieces


def _dropped(count: int) -> str:
    return f"[ddpctl: {wording.counted(count, 'line')} dropped: the log was at its size limit, or the disk was full]\n"


def logs(
    context: Context, *, follow: bool, rank: int | None, host: str | None, tail: int | None, run: str | None
) -> Iterator[Lines]:
    names = [each.name for each in context.config.hosts]
    if host is not None and host not in names:
        raise ConfigError(Finding(f"there is no host {host}", f"choose from {wording.some(names, 10)}"))
    seen = look(context, run)
    views = split(seen).answers
    in_run = {name: view.host or name for name, view in views.items()}
    # A host that the queue passed over still has the plan that names no ranks.
    plan = min((view.plan for view in views.values()), key=lambda plan: plan.queue is not None, default=None)
    if plan is None:
        raise DdpctlError(Finding(f"{context.job} has not run on these hosts", "start it with `ddpctl run`"))
    wanted = {name for name, view in seen.items() if view is not None and host in (None, name)}
    if rank is not None and plan.queue:
        remedy = "choose a trial with --trial" if plan.queue.sweep else "leave out --rank"
        raise ConfigError(
            Finding(f"{context.job} is {'a sweep' if plan.queue.sweep else 'queued'}, and has no ranks", remedy)
        )
    if rank is not None and plan.policy.min_hosts is None:
        owners = {name for name, ranks in plan.ranks().items() if rank in ranks}
        if not owners:
            raise ConfigError(
                Finding(f"there is no rank {rank}", f"the run has {wording.ranks(range(sum(plan.procs.values())))}")
            )
        wanted = {name for name in wanted if in_run.get(name, name) in owners}
    hosts = [each for each in context.config.hosts if each.name in wanted]
    reader = Reader(
        context, plan.run, hosts, None if rank is None else str(rank), seen={n: seen[n] for n in wanted}, names=in_run
    )
    if tail is not None:
        ends = context.fleet.attempt(
            lambda each, agent: agent.call(host_logs.tail, context.job, in_run[each.name], plan.run, lines=tail),
            [each for each in hosts if each.name in views],
        )
        reader.cursors.update(split(ends).answers)
    yield from reader.backlog()
    if follow:
        yield from filter(None, reader.follow())
    if reader.errors():
        raise merge_errors(reader.errors())

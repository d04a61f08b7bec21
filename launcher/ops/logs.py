"""Reading a run's logs from all of its hosts, by cursor, so that a new connection goes on where the old one ended."""

import heapq
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from launcher.config.model import Host
from launcher.contract import wording
from launcher.contract.errors import ConfigError, DdpctlError, Finding, Unreachable, merge_errors
from launcher.contract.events import Lines
from launcher.contract.history import View
from launcher.contract.records import from_data
from launcher.diagnose.summary import Seen
from launcher.ops.context import Context
from launcher.ops.status import look

RETRY_PAUSE = 1.0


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
    _seen_at: dict[str, float] = field(default_factory=dict)

    def backlog(self) -> Iterator[Lines]:
        """What has been written so far, in time order. A host that drops out leaves its error in `seen`."""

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
        hosts = [host for host in self.hosts if not isinstance(self.seen.get(host.name), DdpctlError)]
        first = self.context.fleet.attempt(lambda host, agent: self._read(host, name, None), hosts)
        for lines, cursor in heapq.merge(*map(from_host, hosts), key=lambda item: item[0].time):
            yield self._take(lines, cursor)

    def follow(self) -> Iterator[Lines | None]:
        """Lines as they come, until the run has ended. None means that `seen` has changed, or that time has passed."""
        arrivals: queue.Queue[tuple[str, _Batch | BaseException]] = queue.Queue(maxsize=8)
        leaving = threading.Event()
        for host in self.hosts:
            threading.Thread(target=self._poll, args=(host, arrivals, leaving), daemon=True).start()
        waiting = {host.name for host in self.hosts}
        misses = dict.fromkeys(waiting, 0)  # failed attempts to reach a host since the others ended
        try:
            while any(misses[name] < 2 for name in waiting):
                try:
                    name, arrival = arrivals.get(timeout=0.25)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(arrival, _Batch):
                    yield from (self._take(lines, cursor) for lines, cursor in arrival.lines)
                    if arrival.view:
                        self._see(name, arrival.view)
                        (waiting.add if arrival.view.alive else waiting.discard)(name)
                elif isinstance(arrival, DdpctlError):
                    self._miss(name, arrival)
                    views = [view for view in self.seen.values() if isinstance(view, View)]
                    over = bool(views) and not any(view.alive for view in views)
                    misses[name] += 2 if not isinstance(arrival, Unreachable) else over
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

    def _see(self, name: str, view: View) -> None:
        if isinstance(self.seen.get(name), DdpctlError):
            self.context.note(f"{name}: connected again")
        self.seen[name], self._seen_at[name] = view, time.monotonic()

    def _miss(self, name: str, error: DdpctlError) -> None:
        if not isinstance(self.seen.get(name), DdpctlError):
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
            elif arrival.view and not arrival.view.alive and arrival.view.plan.policy.min_hosts is None:
                return  # only an elastic run can be joined again

    def _read(self, host: Host, name: str, pause: float | None, cursors: dict[str, int] | None = None) -> _Batch:
        answer, blob = self.context.fleet.agent(host).fetch(
            "logs.read",
            reader=name,
            job=self.context.job,
            host=host.name,
            run=self.run,
            cursors=dict(self.cursors.get(host.name, {})) if cursors is None else cursors,
            only=self.only,
            pause=pause,
        )
        found, offset = [], 0
        for source, first, count, written, size in answer["records"]:
            text = blob[offset : offset + size].decode("utf-8", "backslashreplace")
            found.append((Lines(host.name, source, text or _dropped(count), written), first + count))
            offset += size
        return _Batch(found, answer["more"], from_data(View, answer.get("view")))


def _dropped(count: int) -> str:
    return f"[ddpctl: {wording.counted(count, 'line')} dropped: the log was at its size limit, or the disk was full]\n"


def logs(
    context: Context, *, follow: bool, rank: int | None, host: str | None, tail: int | None, run: str | None
) -> Iterator[Lines]:
    names = [each.name for each in context.config.hosts]
    if host is not None and host not in names:
        raise ConfigError(Finding(f"there is no host {host}", f"choose from {wording.some(names, 10)}"))
    seen = look(context, run)
    plan = next((view.plan for view in seen.values() if isinstance(view, View)), None)
    if plan is None:
        raise DdpctlError(Finding(f"{context.job} has not run on these hosts", "start it with `ddpctl run`"))
    wanted = {name for name, view in seen.items() if view is not None and host in (None, name)}
    if rank is not None and plan.policy.min_hosts is None:
        owners = {name for name, ranks in plan.ranks().items() if rank in ranks}
        if not owners:
            raise ConfigError(
                Finding(f"there is no rank {rank}", f"the run has {wording.ranks(range(sum(plan.procs.values())))}")
            )
        wanted &= owners
    hosts = [each for each in context.config.hosts if each.name in wanted]
    reader = Reader(context, plan.run, hosts, None if rank is None else str(rank), seen={n: seen[n] for n in wanted})
    if tail is not None:
        ends = context.fleet.attempt(
            lambda each, agent: agent.call("logs.tail", job=context.job, host=each.name, run=plan.run, lines=tail),
            [each for each in hosts if isinstance(seen[each.name], View)],
        )
        reader.cursors.update({name: end for name, end in ends.items() if not isinstance(end, DdpctlError)})
    yield from reader.backlog()
    if follow:
        yield from filter(None, reader.follow())
    if reader.errors():
        raise merge_errors(reader.errors())

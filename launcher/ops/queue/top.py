"""How busy the hosts are, and who holds and waits for their GPUs."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

from launcher.config.model import Host
from launcher.contract.errors import DdpctlError, Finding
from launcher.contract.queue import GpuClaim, Ticket
from launcher.contract.top import GpuLoad, HostLoad, Top, Waiting
from launcher.host.agent.calls import overview
from launcher.host.agent.calls.overview import Reading
from launcher.ops.context import Context
from launcher.plan import roles
from launcher.remote.agent import Agent

RETRY_PAUSE = 5.0
FIRST_WAIT = 2.0  # for all hosts, before the first picture
_CONNECTING = DdpctlError(Finding("connecting"))


def top(context: Context) -> Top:
    return combine(context.fleet.attempt(_read, roles.members(context.config)))


def watch_top(context: Context, every: float) -> Iterator[Top]:
    """Yield the latest readings. Each host is read by a thread of its own, so one that is down delays no other."""
    hosts = roles.members(context.config)
    latest: dict[str, Reading | DdpctlError] = {host.name: _CONNECTING for host in hosts}
    leaving = threading.Event()

    def keep_reading(host: Host) -> None:
        pause = 0.0
        while not leaving.wait(pause):
            try:
                latest[host.name], pause = _read(host, context.fleet.agent(host)), every
            except DdpctlError as error:
                latest[host.name], pause = error, max(every, RETRY_PAUSE)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(leaving.set)
        for host in hosts:
            threading.Thread(target=keep_reading, args=(host,), daemon=True).start()
        deadline = time.monotonic() + FIRST_WAIT
        while _CONNECTING in latest.values() and time.monotonic() < deadline:
            time.sleep(0.05)
        while True:
            yield combine(dict(latest))
            time.sleep(every)


def combine(readings: Mapping[str, Reading | DdpctlError]) -> Top:
    tickets: dict[tuple[Ticket, str], tuple[GpuClaim, dict[str, None]]] = {}
    for name, reading in readings.items():
        for claim in reading.occupancy.claims if isinstance(reading, Reading) else ():
            if claim.ticket and claim.waits:
                tickets.setdefault((claim.ticket, claim.job), (claim, {}))[1][name] = None
    queue = (
        Waiting(claim.job, claim.user, claim.gpus, tuple(hosts), ticket.time / 1e6)
        for (ticket, _), (claim, hosts) in sorted(tickets.items(), key=lambda item: item[0])
    )
    return Top(tuple(_host(name, reading) for name, reading in readings.items()), tuple(queue))


def _read(host: Host, agent: Agent) -> Reading:
    return agent.call(overview.read, host.name, host.local)


def _host(name: str, reading: Reading | DdpctlError) -> HostLoad:
    if isinstance(reading, DdpctlError):
        return HostLoad(name, error=reading.findings[0].message)
    held = [claim for claim in reading.occupancy.claims if claim.ticket is None]
    holders = {unit: claim for claim in held for unit in claim.units}
    gpus = (
        GpuLoad(
            index=gpu.number,
            name=gpu.name,
            percent=gpu.busy_percent,
            memory_used=gpu.memory.total - gpu.memory.available,
            memory_total=gpu.memory.total,
            job=holders[gpu.number].job if gpu.number in holders else None,
            user=holders[gpu.number].user if gpu.number in holders else None,
            users=tuple(process for process in reading.occupancy.processes if process.gpu == gpu.number),
        )
        for gpu in reading.gpus
    )
    total, available = reading.memory
    jobs = tuple(sorted({claim.job for claim in held}))
    return HostLoad(name, reading.cpu_percent, total - available, total, tuple(gpus), jobs)

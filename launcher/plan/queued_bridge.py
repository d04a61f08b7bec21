"""A bridged run in the queue. It has no gates until it is placed, and meanwhile its placer has the relay's port."""

from collections.abc import Mapping

from launcher.contract import wording
from launcher.contract.bridge import CERTIFICATE_FILE
from launcher.contract.errors import Finding, Refused
from launcher.contract.plan import Plan
from launcher.contract.queue import Request


def with_bridge(queued: Mapping[str, Plan], plain: Mapping[str, Plan], bridge_port: int | None) -> dict[str, Plan]:
    """Carry the bridge of a plain launch's plans over to the queued ones."""
    run, ranks = next(iter(queued.values())).run, next(iter(plain.values())).run.ranks()
    request, bridge = run.queue, run.bridge
    if not request or not bridge:
        return dict(queued)
    gates = {host: gate for host, gate in bridge.gates.items() if host in queued}
    _refuse_if_cut_off(request, [host for host in queued if host not in gates])
    placer = next(iter(gates), run.hub_host)
    island_of = {rank: number for number, island in enumerate(bridge.islands) for rank in island}
    candidates = {host: each._replace(island=island_of[ranks[host][0]]) for host, each in request.candidates.items()}
    run = run._replace(
        procs={placer: 0, **run.procs},
        hub=gates.get(placer, run.hub),
        queue=request._replace(candidates=candidates),
        bridge=bridge._replace(
            gates={h: gate._replace(port=bridge_port or 0) for h, gate in gates.items()}, islands=()
        ),
    )

    def bridged(name: str) -> Plan:
        needs_port = name == placer or (name in gates and not request.sweep)
        files = {CERTIFICATE_FILE: (plain[name].host.files or {})[CERTIFICATE_FILE]}
        ports = (bridge_port,) if bridge_port and needs_port else ()
        return Plan(run, queued[name].host._replace(files=files, ports=ports))

    return {name: bridged(name) for name in queued}


def _refuse_if_cut_off(request: Request, hidden: list[str]) -> None:
    """Refuse a run whose placer, or whose placement, could have no host that the others can dial."""
    spans_hosts = not request.sweep and request.gpus > 1
    could_suffice = spans_hosts and sum(request.candidates[host].units for host in hidden) >= request.gpus
    if len(hidden) > 1 and (could_suffice or len(hidden) == len(request.candidates)):
        message = (
            f"{wording.some(hidden)} cannot be dialled, and the run could be left with no host that relays for them"
        )
        raise Refused(Finding(message, "name at most one of them with -H, or launch without --gpus"))

"""The plan of a queued run becomes an ordinary one, once a booking says where it runs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from launcher.contract import variables
from launcher.contract.plan import Plan, ProcessPlan, RunPlan
from launcher.contract.queue import Candidate
from launcher.contract.status import Endpoint
from launcher.host.supervisor.queue.messages import Booking

RING_FILE = "mlx-hosts.json"


def fill(word: str, values: Mapping[str, str]) -> str:
    """Replaces each {NAME} once, so that a value stays text."""
    return re.sub(r"(?<!\$)\{(\w+)\}", lambda found: values.get(found[1], found[0]), word)


def place_run(run: RunPlan, booking: Booking) -> RunPlan:
    assert run.queue and booking.ports
    candidates, first = run.queue.candidates, next(iter(booking.shares))
    master, hub = (Endpoint(candidates[first].address, port) for port in booking.ports[first][:2])
    procs = {host: min(share, candidates[host].most_ranks) for host, share in booking.shares.items()}
    placed = run._replace(procs=procs, master=master, hub=hub, queue=None, was_queued=True)
    if run.bridge:
        placed = _place_bridge(placed, candidates, booking.ports)
    if not run.queue.sweep:
        return placed
    restart_args = tuple(fill(word, run.queue.values(booking.trial)) for word in run.policy.restart_args)
    # `on_exit` is for the sweep as a whole. A trial has no host to share with, and must not judge other trials' saves.
    policy = run.policy._replace(restart_args=restart_args, on_exit=(), shared=())
    return placed._replace(trial=booking.trial, policy=policy)


def _place_bridge(run: RunPlan, candidates: Mapping[str, Candidate], ports: Mapping[str, tuple[int, ...]]) -> RunPlan:
    """Narrows the bridge to the run's hosts. A job that uses torch has no use for the port of MLX's ring."""
    assert run.bridge
    # A host that is alone leaves `bridge_port` to others, since it may run several trials at once.
    doors = run.bridge.gates if len(run.procs) > 1 else {run.hub_host: Endpoint("127.0.0.1", 0)}
    gates = {host: door._replace(port=door.port or ports[host][2]) for host, door in doors.items() if host in run.procs}
    islands: dict[int, tuple[int, ...]] = {}
    for host, ranks in run.ranks().items():
        islands[candidates[host].island] = (*islands.get(candidates[host].island, ()), *ranks)
    bridge = run.bridge._replace(gates=gates, islands=tuple(filter(None, islands.values())))
    return run._replace(hub=run.hub._replace(address="127.0.0.1"), bridge=bridge)


def place(plan: Plan, booking: Booking, numbers: tuple[int, ...], run_dir: str) -> Plan:
    """Makes this host's plan for the units `numbers`. A host that the booking leaves out gets no process."""
    request, host, run = plan.run.queue, plan.host, place_run(plan.run, booking)
    assert request and host.units and booking.ports
    if host.name not in run.procs:
        return Plan(run, host._replace(processes=(), units=None))
    ring = [
        [f"{request.candidates[name].address}:{port}"]
        for name, procs in run.procs.items()
        for port in booking.ports[name][2 : 2 + procs]
    ]
    has_ring = len(ring) > 1 and not any(":" in request.candidates[name].address for name in run.procs)
    model, values = host.processes[0], request.values(booking.trial)
    env = {name: value for name, value in model.env.items() if name not in ("MLX_RANK", "MLX_HOSTFILE")}
    if host.units.are_gpus:
        env.update(CUDA_VISIBLE_DEVICES=",".join(map(str, numbers)), CUDA_DEVICE_ORDER="PCI_BUS_ID")
    if request.sweep:
        env["DDPCTL_TRIAL"] = str(booking.trial)
    ranks, group = run.ranks()[host.name], list(run.procs).index(host.name)

    def process(local_rank: int, rank: int) -> ProcessPlan:
        own = variables.for_rank(run, rank, local_rank, group, len(ranks), run_dir)
        if "PET_NODE_RANK" in env:
            own.update(variables.for_bare_launcher(run, group))
        if has_ring:
            own.update(MLX_RANK=str(rank), MLX_HOSTFILE=f"{run_dir}/{RING_FILE}")
        argv = tuple(fill(word, values) for word in model.argv)
        return model._replace(source=str(rank), argv=argv, env={**env, **own})

    gate = run.bridge.gates.get(host.name) if run.bridge else None
    placed = host._replace(
        processes=tuple(process(*pair) for pair in enumerate(ranks)),
        files={**(host.files or {}), **({RING_FILE: json.dumps(ring)} if has_ring else {})},
        ports=(*booking.ports[host.name], *([gate.port] if gate else ())),
        units=host.units._replace(numbers=numbers),
    )
    return Plan(run, placed)

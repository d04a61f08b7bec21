"""Whether a run can use the bridge, whether it must, and how its hosts then reach each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.bridge.layout import unsupported_torch
from launcher.config.model import Config
from launcher.contract import wording
from launcher.contract.bridge import CERTIFICATE_FILE, BridgePlan
from launcher.contract.errors import Finding
from launcher.contract.plan import Plan, RunPlan
from launcher.contract.probes import Dial, Reach
from launcher.contract.status import Endpoint
from launcher.plan.network import Link, Network, Reaches, Site, reached
from launcher.plan.variables import for_interface

Needs = Mapping[str, tuple[str, ...] | None]
MAX_RANKS = 64  # every rank has a connection to every other, and two threads for it


@dataclass(frozen=True)
class Bridging:
    reason: str
    network: Network
    gates: dict[str, Endpoint]
    islands: Sequence[Sequence[Site]]


def applies(config: Config, workers: Sequence[Site], needs: Needs) -> bool:
    """Whether this is a job whose collectives the bridge could carry."""
    if config.job.collectives == "native" or config.serve or config.torchrun:
        return False
    if any(site.host.program.launcher for site in workers):  # its own rendezvous would not go through the gate
        return False
    if config.job.collectives == "bridge":
        return True
    return all("torch" in (own if (own := needs[site.name]) is not None else _packages(site)) for site in workers)


def obstacles(workers: Sequence[Site], ranks: int) -> list[Finding]:
    found = [
        Finding(problem, "install a torch in that range", (site.name,))
        for site in workers
        if (version := _packages(site).get("torch", "unknown")) != "unknown" and (problem := unsupported_torch(version))
    ]
    if ranks > MAX_RANKS:
        remedy = "use fewer, or hosts of one system that reach each other on all ports"
        found.append(Finding(f"the bridge carries at most {MAX_RANKS} ranks, and the job has {ranks}", remedy))
    return found


def certain_reason(config: Config, workers: Sequence[Site], *, uses_mps: bool, needs_nccl: bool = False) -> str | None:
    """Say why the job needs the bridge on any network."""
    families = dict.fromkeys(site.survey.identity.family for site in workers)
    if config.job.collectives == "bridge":
        return 'collectives = "bridge"'
    if len(families) > 1:
        return f"ranks are on {' and '.join(wording.SYSTEM_NAMES[family] for family in families)}"
    if uses_mps and "darwin" in families:
        return "the script names MPS, whose tensors Gloo does not take"
    if needs_nccl and "linux" not in families:
        return f"the script names NCCL, which {wording.SYSTEM_NAMES[next(iter(families))]} lacks"
    return None


def gate_port(site: Site) -> int:
    pinned = site.survey.ports.get("bridge")
    return pinned.number if pinned else site.survey.probe_port


def plan_dials(workers: Sequence[Site]) -> dict[str, list[Dial]]:
    """Every host dials every other at its gate's port, and at a random one, which shows who can use Gloo."""
    return {
        site.name: [
            dial
            for target in workers
            if target is not site
            for port in dict.fromkeys((gate_port(target), target.survey.probe_port))
            for dial in _dials(site, target, port)
        ]
        for site in workers
    }


def all_ports_open(workers: Sequence[Site], reaches: Reaches) -> bool:
    return all(reached(reaches, site, target) for site in workers for target in workers if target is not site)


def lay_out(config: Config, reason: str, workers: Sequence[Site], reaches: Reaches) -> Bridging | None:
    """Returns None if there is no host that all the others can dial."""
    doors = {site.name: reach for site in workers if (reach := _reached_by_all(site, workers, reaches))}
    if not doors:
        return None
    gates = {name: Endpoint(reach.address or reach.dial.address, reach.dial.port) for name, reach in doors.items()}
    network = {}
    for site in workers:
        if door := doors.get(site.name):
            address, own = gates[site.name].address, door.arrived
        else:
            address = own = next(r.source or "" for r in reaches[site.name] if r.ok and r.dial.host in doors)
        interface = site.interface_of(own)
        network[site.name] = Link(address, interface.name if interface else _loopback(site))
    islands: list[list[Site]] = []
    for site in workers:
        joinable = (each for each in islands if all(_can_use_gloo(site, other, network, reaches) for other in each))
        if config.job.collectives == "auto" and (island := next(joinable, None)):
            island.append(site)
        else:
            islands.append([site])
    return Bridging(reason, network, gates, islands)


def on_loopback(config: Config, reason: str, workers: Sequence[Site], network: Network) -> Bridging:
    gates = {site.name: Endpoint(network[site.name].address, gate_port(site)) for site in workers}
    as_one = config.job.collectives == "auto" and len({site.survey.identity.family for site in workers}) == 1
    return Bridging(reason, network, gates, [workers] if as_one else [[site] for site in workers])


def bridge_run(run: RunPlan, bridging: Bridging) -> RunPlan:
    ranks = run.ranks()
    islands = [tuple(rank for site in sites for rank in ranks[site.name]) for sites in bridging.islands]
    first = next(site for sites in bridging.islands for site in sites if site.name == run.hub_host)
    # The gate may have the hub's usual port, and a job that uses torch has no use for the port of MLX's ring.
    hub = Endpoint("127.0.0.1", first.survey.ports["ring0"].number)
    return run._replace(hub=hub, bridge=BridgePlan(bridging.reason, bridging.gates, tuple(islands)))


def bridge_hosts(plans: Mapping[str, Plan], bridging: Bridging, certificate: str) -> dict[str, Plan]:
    bridged = {}
    for sites in bridging.islands:
        for site in sites:
            plan, added = plans[site.name], {}
            if len(sites) == 1:  # so that Gloo and NCCL open no port to the network
                added = {k: v for k, v in for_interface(_loopback(site)).items() if k not in site.host.env}
                added["DDPCTL_GLOO_ADDRESS"] = f"127.0.0.1 {_loopback(site)}"
            processes = tuple(
                each._replace(env={**each.env, **added, "DDPCTL_HOOKS": _with_bridge(each.env.get("DDPCTL_HOOKS"))})
                for each in plan.host.processes
            )
            host = plan.host._replace(
                processes=processes,
                files={**(plan.host.files or {}), CERTIFICATE_FILE: certificate},
                ports=tuple(dict.fromkeys([*plan.host.ports, gate_port(site)])),
            )
            bridged[site.name] = plan._replace(host=host)
    return {name: bridged[name] for name in plans}


def describe(bridging: Bridging) -> str:
    text = f"collectives go through the bridge, because {bridging.reason}"
    if hidden := [name for name in bridging.network if name not in bridging.gates]:
        text += f"; {wording.some(hidden)} cannot be dialled, and will dial out"
    ports = {gate.port for gate in bridging.gates.values()}
    return f"{text}; it uses port {min(ports)}" if len(ports) == 1 else text


def _with_bridge(hooks: str | None) -> str:
    return f"{hooks},bridge" if hooks else "bridge"


def _packages(site: Site) -> Mapping[str, str]:
    return site.survey.python.packages if site.survey.python else {}


def _loopback(site: Site) -> str:
    interface = site.interface_of("127.0.0.1")
    return interface.name if interface else "lo"


def _dials(site: Site, target: Site, port: int) -> list[Dial]:
    if target.host.address:  # even one of the dialler's own, as where Windows forwards a port to WSL
        return [Dial(target.name, target.host.address, port, target.survey.probe_token)]
    return site.dials(target, port)


def _reached_by_all(target: Site, workers: Sequence[Site], reaches: Reaches) -> Reach | None:
    found = [reached(reaches, site, target, gate_port(target)) for site in workers if site is not target]
    return next((found[0][address] for address in target.addresses if all(address in each for each in found)), None)


def _can_use_gloo(site: Site, other: Site, network: Network, reaches: Reaches) -> bool:
    def is_open(dialler: Site, target: Site) -> bool:
        address = network[target.name].address
        return target.interface_of(address) is not None and address in reached(reaches, dialler, target)

    # An island of GPUs uses NCCL, in which a rank on a CPU cannot take part.
    ours, theirs = ((each.survey.identity.family, bool(each.survey.gpus)) for each in (site, other))
    return ours == theirs and is_open(site, other) and is_open(other, site)

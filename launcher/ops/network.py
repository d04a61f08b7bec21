"""Proving the networks that the hosts share, and taking the fastest."""

from collections.abc import Mapping, Sequence

from launcher.contract.errors import Finding, Refused, fold_findings
from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data
from launcher.diagnose.paths import check_network, why_no_network
from launcher.ops.context import Context
from launcher.plan.network import Network, Reaches, Site, fingerprint, on_one_machine, plan_dials, shared_networks
from launcher.project import cache

MEASURE_BYTES = 24 * 2**20
MEASURED_HOSTS = 3
# A short measurement is noisy, so a likelier network keeps its place unless another is clearly faster.
CLEARLY_FASTER = 1.5


def choose_network(context: Context, sites: Sequence[Site]) -> tuple[Network, list[Finding]]:
    """Raises `Refused` if they share none. The findings are about the one that was chosen."""
    loopback = on_one_machine(sites)
    if loopback:
        return loopback, []
    workers = [site for site in sites if site.host.procs != 0]
    coordinator = next((site for site in sites if site.host.procs == 0), None)
    dials = plan_dials(workers, coordinator)
    remembered = cache.load("network", fingerprint(sites))
    for hasty in (True, False):
        reaches = dial(context, sites, dials, hasty=hasty)
        networks = shared_networks(workers, coordinator, reaches)
        known = [network for network in networks if network[workers[0].name].address == remembered]
        certain = not any(reach.outcome == "pending" for found in reaches.values() for reach in found)
        if not networks or (remembered and not known and not certain):
            if certain:
                break
            continue
        network = known[0] if known else _fastest(context, sites, workers, networks)
        findings = list(check_network(workers, coordinator, reaches, network))
        if certain or all(finding.severity != "error" for finding in findings):
            return network, findings
    raise Refused(*fold_findings(why_no_network(workers, coordinator, reaches)))


def dial(
    context: Context, sites: Sequence[Site], dials: Mapping[str, Sequence[Dial]], *, hasty: bool = False
) -> Reaches:
    return context.fleet.each(
        lambda host, agent: [from_data(Reach, r) for r in agent.call("net.dial", dials=dials[host.name], hasty=hasty)],
        [site.host for site in sites if site.name in dials],
    )


def _fastest(context: Context, sites: Sequence[Site], workers: Sequence[Site], networks: Sequence[Network]) -> Network:
    first = workers[0]
    distant = [site for site in workers if site.survey.identity.machine != first.survey.identity.machine]
    if len(networks) == 1 or not distant:
        return networks[0]
    speeds = [min(_speed(context, site, first, network) for site in distant[:MEASURED_HOSTS]) for network in networks]
    best = next(index for index, speed in enumerate(speeds) if speed * CLEARLY_FASTER >= max(speeds))
    links = [network[first.name] for network in networks]
    rates = [f"{link.interface} ({link.address}, {bit_rate(speed)})" for link, speed in zip(links, speeds, strict=True)]
    context.note(f"network: taking {rates.pop(best)} over {', '.join(rates)}")
    cache.store("network", fingerprint(sites), links[best].address)
    return networks[best]


def _speed(context: Context, site: Site, target: Site, network: Network) -> float:
    probe = Dial(target.name, network[target.name].address, target.survey.probe_port, target.survey.probe_token)
    return dial(context, [site], {site.name: [probe._replace(size=MEASURE_BYTES)]})[site.name][0].bytes_per_second or 0


def bit_rate(bytes_per_second: float) -> str:
    bits = bytes_per_second * 8
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.{0 if bits >= 1e7 else 1}f} Mbit/s"

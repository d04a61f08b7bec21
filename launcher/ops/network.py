"""Proving the networks that the hosts share, and taking the fastest."""

from collections.abc import Mapping, Sequence

from launcher.contract.errors import Finding, Refused, fold_findings
from launcher.contract.probes import Dial, Reach
from launcher.contract.records import from_data
from launcher.diagnose.paths import check_network, why_no_network
from launcher.ops.context import Context
from launcher.plan.network import (
    Network,
    Reaches,
    Site,
    fingerprint,
    in_waves,
    on_one_machine,
    plan_dials,
    shared_networks,
    split_roles,
)
from launcher.project import cache

MEASURE_BYTES = 24 * 2**20
MEASURED_HOSTS = 3
# A short measurement is noisy, so a likelier network keeps its place unless another is clearly faster.
CLEARLY_FASTER = 1.5


def choose_network(context: Context, sites: Sequence[Site]) -> tuple[Network, list[Finding]]:
    """Raises `Refused` if they share none. The findings are about the one that was chosen."""
    loopback = on_one_machine(context.config, sites)
    if loopback:
        return loopback, []
    workers, coordinator = split_roles(sites)
    remembered = cache.load("network", fingerprint(sites))
    network, reaches = prove(context, sites, plan_dials(workers, coordinator), remembered)
    if network is None:
        raise Refused(*fold_findings(why_no_network(workers, coordinator, reaches)))
    return network, list(check_network(workers, coordinator, reaches, network))


def prove(
    context: Context, sites: Sequence[Site], dials: Mapping[str, Sequence[Dial]], remembered: str | None = None
) -> tuple[Network | None, Reaches]:
    """`remembered` is the first host's address on the network that was fastest before."""
    workers, coordinator = split_roles(sites)

    def known(networks: Sequence[Network]) -> Network | None:
        return next((network for network in networks if network[workers[0].name].address == remembered), None)

    def is_sound(network: Network) -> bool:
        return all(finding.severity != "error" for finding in check_network(workers, coordinator, reaches, network))

    # Addresses that lead nowhere are common, and are worth waiting for only if the rest will not do.
    first, second = (dial(context, sites, wave, hasty=True) for wave in in_waves(sites, dials))
    reaches: Reaches = {name: [*first.get(name, ()), *second.get(name, ())] for name in dials}
    networks = shared_networks(workers, coordinator, reaches)
    if not any(map(is_sound, networks)) or (remembered and not known(networks)):
        reaches = settle(context, sites, reaches)
        networks = shared_networks(workers, coordinator, reaches)
    networks = list(filter(is_sound, networks)) or networks[:1]
    if not networks:
        return None, reaches
    if network := known(networks):
        return network, reaches
    if remembered:
        message = f"the network that was fastest, where it is {remembered}, no longer joins all the hosts"
        remedy = "check its cables and firewalls with `ddpctl doctor`"
        context.listener(Finding(message, remedy, (workers[0].name,), "warning"))
    return _fastest(context, sites, workers, networks), reaches


def dial(
    context: Context, sites: Sequence[Site], dials: Mapping[str, Sequence[Dial]], *, hasty: bool = False
) -> Reaches:
    return context.fleet.each(
        lambda host, agent: [from_data(Reach, r) for r in agent.call("net.dial", dials=dials[host.name], hasty=hasty)],
        [site.host for site in sites if site.name in dials],
    )


def settle(context: Context, sites: Sequence[Site], reaches: Reaches) -> Reaches:
    """Dial again whatever was not waited for."""
    pending = {name: [reach.dial for reach in found if reach.outcome == "pending"] for name, found in reaches.items()}
    again = dial(context, sites, {name: dials for name, dials in pending.items() if dials})
    return {name: list({r.dial: r for r in (*found, *again.get(name, ()))}.values()) for name, found in reaches.items()}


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
    """The better of two tries, because one stall of either host spoils a measurement, and the choice is kept."""
    probe = Dial(target.name, network[target.name].address, target.survey.probe_port, target.survey.probe_token)
    dials = {site.name: [probe._replace(size=MEASURE_BYTES)]}
    return max(dial(context, [site], dials)[site.name][0].bytes_per_second or 0 for _ in range(2))


def bit_rate(bytes_per_second: float) -> str:
    bits = bytes_per_second * 8
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.{0 if bits >= 1e7 else 1}f} Mbit/s"

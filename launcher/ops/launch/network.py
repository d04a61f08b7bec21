"""Proving the networks that the hosts share, and taking the fastest."""

from collections.abc import Mapping, Sequence

from launcher.contract.errors import Finding, Refused, fold_findings, raise_on_errors
from launcher.contract.probes import Dial
from launcher.contract.wording import bit_rate
from launcher.diagnose.paths import check_network, why_no_network
from launcher.host.agent.calls import net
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


def choose_network(context: Context, sites: Sequence[Site]) -> Network:
    """Prove and choose the hosts' network. Raises `Refused` if they share none that works."""
    loopback = on_one_machine(context.config, sites)
    if loopback:
        return loopback
    workers, coordinator = split_roles(sites)
    remembered = cache.load("network", fingerprint(sites))
    network, reaches = prove(context, sites, plan_dials(workers, coordinator), remembered)
    if network is None:
        raise Refused(*fold_findings(why_no_network(workers, coordinator, reaches)))
    findings = list(check_network(workers, coordinator, reaches, network))
    context.warn(findings)
    raise_on_errors(findings)
    return network


def prove(
    context: Context, sites: Sequence[Site], dials: Mapping[str, Sequence[Dial]], remembered: str | None = None
) -> tuple[Network | None, Reaches]:
    """Make the dials, and pick the best network that they prove.

    `remembered` is the first host's address on the network that was fastest before.
    """
    workers, coordinator = split_roles(sites)

    def known(networks: Sequence[Network]) -> Network | None:
        return next((network for network in networks if network[workers[0].name].address == remembered), None)

    def is_sound(network: Network) -> bool:
        return all(finding.severity != "error" for finding in check_network(workers, coordinator, reaches, network))

    # Addresses that lead nowhere are common, and are worth waiting for only if the rest will not do.
    first, second = (dial(context, sites, wave, hasty=True) for wave in in_waves(sites, dials))
    reaches: Reaches = {name: [*first.get(name, ()), *second.get(name, ())] for name in dials}
    networks = shared_networks(workers, coordinator, reaches)
    remembered_is_missing = remembered and not known(networks)
    if remembered_is_missing or not any(map(is_sound, networks)):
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
        lambda host, agent: agent.call(net.dial, dials[host.name], hasty),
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
    others = [rate for index, rate in enumerate(rates) if index != best]
    context.note(f"network: taking {rates[best]} over {', '.join(others)}")
    cache.store("network", fingerprint(sites), links[best].address)
    return networks[best]


def _speed(context: Context, site: Site, target: Site, network: Network) -> float:
    """Measure twice and take the better, because one stall spoils a measurement, and the choice is cached."""
    probe = Dial(target.name, network[target.name].address, target.survey.probe_port, target.survey.probe_token)
    dials = {site.name: [probe._replace(size=MEASURE_BYTES)]}
    return max(dial(context, [site], dials)[site.name][0].bytes_per_second or 0 for _ in range(2))

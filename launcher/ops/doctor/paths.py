"""Probing every ordered pair of hosts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from launcher.contract.errors import Finding
from launcher.contract.probes import Dial, Reach
from launcher.diagnose.paths import broken_path, check_network, check_routes, closed_port, why_no_network
from launcher.ops.context import Context
from launcher.ops.launch.network import dial, prove, settle
from launcher.plan.network import Network, Path, Reaches, Site, on_one_machine, pairs, plan_dials, split_roles

BULK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class PathReport:
    network: Network | None
    paths: tuple[Path, ...]
    findings: tuple[Finding, ...]


def find_paths(context: Context, sites: Sequence[Site]) -> tuple[Network | None, Reaches]:
    """Dial every pair at once with small transfers, so that dropped packets cost one timeout in all."""
    loopback = on_one_machine(context.config, sites)
    if loopback:
        return loopback, {}
    return prove(context, sites, plan_dials(*split_roles(sites), every_pair=True))


def measure_paths(context: Context, sites: Sequence[Site], network: Network | None, reaches: Reaches) -> PathReport:
    if not reaches:
        return PathReport(network, (), ())
    workers, coordinator = split_roles(sites)
    warnings = [finding for site in workers for finding in check_routes(site, reaches[site.name])]
    if network is None:
        errors = why_no_network(workers, coordinator, reaches, every_pair=True)
    else:
        errors = list(check_network(workers, coordinator, reaches, network))
        chosen = {name: [reach for reach in found if _is_on(network, reach)] for name, found in reaches.items()}
        reaches = _measure_bandwidth(context, sites, settle(context, sites, chosen))
        errors += _check_pairs(workers, coordinator, network, reaches)
    paths = [
        Path(site.name, target.name, _best(reaches[site.name], target, target.survey.probe_port))
        for site, target in pairs(workers, coordinator, every_pair=True)
        if site is not target
    ]
    return PathReport(network, tuple(paths), (*errors, *warnings))


def _is_on(network: Network, reach: Reach) -> bool:
    return (reach.address or reach.dial.address) == network[reach.dial.host].address


def _measure_bandwidth(context: Context, sites: Sequence[Site], reaches: Reaches) -> Reaches:
    """Measure bandwidth in rounds. In each, a host sends to one peer and receives from one, so no link is shared."""
    results = {name: {reach.dial: reach for reach in found} for name, found in reaches.items()}
    for distance in range(1, len(sites)):
        targets = {site.name: sites[(index + distance) % len(sites)] for index, site in enumerate(sites)}
        for on_random_port in (True, False):
            small = {
                name: [
                    reach.dial
                    for reach in found
                    if reach.ok
                    and reach.dial.host == targets[name].name
                    and (reach.dial.port == targets[name].survey.probe_port) == on_random_port
                ]
                for name, found in reaches.items()
            }
            for name, found in dial(context, sites, _in_bulk(small)).items():
                results[name].update(zip(small[name], found, strict=True))
    return {name: list(found.values()) for name, found in results.items()}


def _in_bulk(dials: Mapping[str, Sequence[Dial]]) -> dict[str, list[Dial]]:
    return {name: [each._replace(size=BULK_BYTES) for each in own] for name, own in dials.items() if own}


def _check_pairs(
    workers: Sequence[Site], coordinator: Site | None, network: Network, reaches: Reaches
) -> Iterator[Finding]:
    for site, target in pairs(workers, coordinator, every_pair=True):
        own, master = reaches[site.name], target.survey.ports.get("master")
        if not _best(own, target, target.survey.probe_port):
            yield broken_path(site, target, own)
        elif master and master.free and site is not target and not _best(own, target, master.number):
            closed = closed_port(site, target, "master", network[target.name].address)
            # Only the first host listens on it, as long as the order stays as it is.
            yield closed if target is workers[0] else closed._replace(severity="warning")


def _best(reaches: Sequence[Reach], target: Site, port: int) -> Reach | None:
    return next((r for r in reaches if r.ok and (r.dial.host, r.dial.port) == (target.name, port)), None)

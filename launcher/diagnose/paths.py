"""Saying why hosts cannot reach each other."""

import ipaddress
from collections.abc import Iterator, Sequence

from launcher.contract.errors import Finding
from launcher.contract.probes import Reach
from launcher.diagnose.checks import interfaces_of
from launcher.plan.network import Network, Reaches, Site, neighbour, reached

_NO_ROUTE_ON_MACOS = 65


def why_no_network(workers: Sequence[Site], coordinator: Site | None, reaches: Reaches) -> list[Finding]:
    pairs = {
        (site.name, target.name): (site, target)
        for index, site in enumerate(workers)
        for target in (coordinator, workers[0], neighbour(workers, index))
        if target and (target is not site or len(workers) == 1)
    }
    findings = [
        broken_path(site, target, reaches) for site, target in pairs.values() if not reached(reaches, site, target)
    ]
    if findings:
        return findings
    listing = "; ".join(f"{site.name} has {interfaces_of(site.survey)}" for site in workers[:4])
    message = f"the hosts reach each other, but on no one network that they all share: {listing}"
    return [Finding(message, "join them to one network, or set each host's `address`", tuple(s.name for s in workers))]


def check_network(
    workers: Sequence[Site], coordinator: Site | None, reaches: Reaches, network: Network
) -> Iterator[Finding]:
    """Faults that remain on a network that the hosts do share."""
    for target in filter(None, [workers[0], coordinator]):
        for purpose, port in target.survey.ports.items():
            for site in workers:
                tried = [
                    reach
                    for reach in reaches[site.name]
                    if (reach.dial.host, reach.dial.port) == (target.name, port.number)
                ]
                if tried and not any(reach.ok and reach.address == network[target.name].address for reach in tried):
                    message = (
                        f"cannot reach the {purpose} port, {port.number}, on {target.name}, although other ports work"
                    )
                    remedy = f"open it in {target.name}'s firewall{', or set master_port' * (purpose == 'master')}"
                    yield Finding(message, remedy, (site.name,))
    for site in workers:
        link = network[site.name]
        interface = site.interface_of(link.address)
        if interface is None and not site.host.env.get("GLOO_SOCKET_IFNAME"):
            message = f"its address {link.address} is forwarded to it, but Gloo advertises that of {link.interface}"
            yield Finding(message, "join the hosts with a VPN such as WireGuard", (site.name,), "warning")
        elif interface and interface.kind != "loopback" and interface.addresses[0].ip != link.address:
            first = interface.addresses[0].ip
            message = f"Gloo will use {first}, the first address of {link.interface}, and not {link.address}"
            yield Finding(message, f"if peers cannot reach {first}, remove it", (site.name,), "warning")


def broken_path(site: Site, target: Site, reaches: Reaches) -> Finding:
    """Why `site` found `target` at none of its addresses."""
    toward = [reach for reach in reaches[site.name] if reach.dial.host == target.name]
    tried = [reach for reach in toward if reach.dial.port == target.survey.probe_port]
    where = "; ".join(f"{reach.dial.address}: {reach.error or 'no answer'}" for reach in tried)
    message, remedy = _explain(site, target, tried, open_port=next((r.dial.port for r in toward if r.ok), None))
    return Finding(f"{message} ({where})" if where else message, remedy, (site.name,))


def _explain(site: Site, target: Site, tried: Sequence[Reach], open_port: int | None) -> tuple[str, str]:
    name = target.name
    overlay = "put the hosts on one network or VPN such as WireGuard, or set `address` to one that peers can reach"
    if not tried:
        return f"cannot reach {name}, whose addresses are private to it: {interfaces_of(target.survey)}", overlay
    if any(reach.outcome == "transfer" for reach in tried):
        remedy = "the MTU is too high for the path: lower it on both, as in `sudo ip link set dev wg0 mtu 1280`"
        return f"small packets reach {name}, but large ones vanish", remedy
    firewall = f"let {name}'s firewall accept all TCP from the other hosts: ranks dial each other on random ports"
    if open_port:
        return f"reaches port {open_port} on {name}, but not a random port", firewall
    if site.survey.identity.family == "darwin" and any(reach.errno == _NO_ROUTE_ON_MACOS for reach in tried):
        remedy = "allow it in System Settings > Privacy & Security > Local Network"
        return f"macOS keeps this Python off the local network, so it cannot reach {name}", remedy
    if all(reach.outcome == "resolve" for reach in tried):
        return f"cannot resolve {name}'s `address`", "give an IP address"
    twins = [each.name for each in site.survey.interfaces if any(_on_link(each.addresses, reach) for reach in tried)]
    if len(twins) > len({reach.dial.address for reach in tried}):
        remedy = "give each link a subnet of its own, such as 192.168.5.0/24 for a Thunderbolt Bridge"
        return (
            f"cannot reach {name}: {' and '.join(twins)} are in one subnet, so packets may leave by the wrong one",
            remedy,
        )
    if twins or target.host.address:
        return f"cannot reach {name} on a random port", firewall
    return f"cannot reach {name}, whose addresses may be private to it", f"{overlay}; or {firewall}"


def _on_link(addresses: Sequence[tuple[str, int]], reach: Reach) -> bool:
    try:
        wanted = ipaddress.ip_address(reach.dial.address)
    except ValueError:
        return False
    return any(wanted in ipaddress.ip_network(address, strict=False) for address in addresses)

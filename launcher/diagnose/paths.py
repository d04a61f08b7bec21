"""Saying why hosts cannot reach each other."""

import ipaddress
import shlex
from collections.abc import Iterator, Sequence

from launcher.contract.errors import Finding
from launcher.contract.probes import Reach
from launcher.diagnose.checks import interfaces_of
from launcher.plan.network import Network, Reaches, Site, pairs, reached

_NO_ROUTE_ON_MACOS = 65
_OVERLAY = "put the hosts on one network or VPN such as WireGuard, or set `address` to one that peers can reach"
_OWN_SUBNET = "give each link a subnet of its own, such as 192.168.5.0/24 for a Thunderbolt Bridge"


def why_no_network(
    workers: Sequence[Site], coordinator: Site | None, reaches: Reaches, *, every_pair: bool = False
) -> list[Finding]:
    findings = [
        broken_path(site, target, reaches[site.name])
        for site, target in pairs(workers, coordinator, every_pair=every_pair)
        if not reached(reaches, site, target)
    ]
    if findings:
        return findings
    listing = "; ".join(f"{site.name} has {interfaces_of(site.survey)}" for site in workers[:4])
    message = f"the hosts reach each other, but on no one network that they all share: {listing}"
    return [Finding(message, "join them to one network, or set each host's `address`", tuple(s.name for s in workers))]


def check_network(
    workers: Sequence[Site], coordinator: Site | None, reaches: Reaches, network: Network
) -> Iterator[Finding]:
    """Finds the faults that remain on a network that the hosts do share."""
    for target in filter(None, [workers[0], coordinator]):
        for purpose, port in target.survey.ports.items():
            for site in workers:
                tried = [r for r in reaches[site.name] if (r.dial.host, r.dial.port) == (target.name, port.number)]
                if tried and not any(reach.ok and reach.address == network[target.name].address for reach in tried):
                    yield closed_port(site, target, purpose, network[target.name].address)
    for site in workers:
        if "GLOO_SOCKET_IFNAME" not in site.host.env:
            yield from _forwarded(site, network)


def closed_port(site: Site, target: Site, purpose: str, address: str) -> Finding:
    number = target.survey.ports[purpose].number
    message = f"cannot reach the {purpose} port, {number}, on {target.name}, although other ports work"
    alternative = ", or set master_port" if purpose == "master" else ""
    return Finding(message, _firewall(target, address) + alternative, (site.name,))


def check_routes(site: Site, reaches: Sequence[Reach]) -> Iterator[Finding]:
    """Finds the routing faults that may go unnoticed, because packets still arrive by a slower way."""
    for reach in reaches:
        if fault := _route_fault(site, reach.dial.address, reach.source):
            yield Finding(fault, _OWN_SUBNET, (site.name,), "warning")


def broken_path(site: Site, target: Site, reaches: Sequence[Reach]) -> Finding:
    """Explains why `site` found `target` at none of the addresses in `reaches`."""
    toward = [reach for reach in reaches if reach.dial.host == target.name]
    tried = [reach for reach in toward if reach.dial.port == target.survey.probe_port]
    where = "; ".join(f"{reach.dial.address}: {reach.error or 'no answer'}" for reach in tried)
    opened = next((reach for reach in toward if reach.ok), None)
    message, remedy = _explain(site, target, tried, opened) if tried else _nothing_to_dial(target)
    return Finding(f"{message} ({where})" if where else message, remedy, (site.name,))


def kept_off_the_local_network(site: Site, reaches: Sequence[Reach]) -> str | None:
    """Returns the remedy if macOS's Local Network privacy stopped these dials."""
    stopped = next((reach for reach in reaches if reach.errno == _NO_ROUTE_ON_MACOS), None)
    if site.survey.identity.family != "darwin" or stopped is None:
        return None
    # The permission is an app's. What runs under sshd has no app, and is exempt only until its session ends.
    interface = site.interface_of(stopped.source)
    key = f"Allowed{'WiFi' if interface and interface.kind == 'wifi' else 'Ethernet'}LocalNetworkAddresses"
    command = f"sudo defaults write com.apple.network.local-network {key} -array-add {_subnet(site, stopped.source)}"
    exempt = f"on macOS 15.5 or later, run `{command}` there and restart it"
    if site.host.local:
        return f"allow the terminal app in System Settings > Privacy & Security > Local Network; or, {exempt}"
    return exempt


def blocked_program(source: str, target: Site, program: str, reach: Reach) -> Finding:
    message = f"{source} reaches its other programs, but not the job's Python, {program} ({reach.error or 'no answer'})"
    return Finding(message, _firewall(target, reach.dial.address, program), (target.name,))


def _forwarded(site: Site, network: Network) -> Iterator[Finding]:
    link = network[site.name]
    if site.interface_of(link.address) is None:
        message = f"its address {link.address} is forwarded to it, but Gloo advertises that of {link.interface}"
        yield Finding(message, "join the hosts with a VPN such as WireGuard", (site.name,), "warning")


def _nothing_to_dial(target: Site) -> tuple[str, str]:
    cards = [each for each in target.survey.interfaces if each.kind not in ("loopback", "container")]
    if cards and all(ip.startswith("fe80:") for each in cards for ip, _ in each.addresses):
        message = f"cannot reach {target.name}, which has only IPv6 link-local addresses, and torch cannot use those"
        cable = min(cards, key=lambda card: (card.kind != "thunderbolt", card.kind != "ethernet"))
        return message, f"give {cable.name} an address there, such as 192.168.5.2/24"
    return f"cannot reach {target.name}, whose addresses are private to it: {interfaces_of(target.survey)}", _OVERLAY


def _explain(site: Site, target: Site, tried: Sequence[Reach], opened: Reach | None) -> tuple[str, str]:
    name = target.name
    if stalled := next((reach for reach in tried if reach.outcome == "transfer"), None):
        return f"small packets reach {name}, but large ones vanish", _lower_mtu(target, stalled)
    if opened:
        return f"reaches port {opened.dial.port} on {name}, but not a random port", _firewall(target, opened.address)
    if remedy := kept_off_the_local_network(site, tried):
        return f"macOS keeps this Python off the local network, so it cannot reach {name}", remedy
    if all(reach.outcome == "resolve" for reach in tried):
        return f"cannot resolve {name}'s `address`", "give an IP address"
    if all(reach.outcome == "answer" for reach in tried):
        return f"finds another machine, or a proxy, where {name} should be", _OVERLAY
    for reach in tried:
        if fault := _route_fault(site, reach.dial.address, reach.source):
            return f"cannot reach {name}: {fault}", _OWN_SUBNET
        if reach.source and (fault := _route_fault(target, reach.source, None)):
            return f"cannot reach {name}: there, {fault}", _OWN_SUBNET
    near = next((reach for reach in tried if site.links_to(reach.dial.address)), None)
    if target.host.address and not target.interface_of(target.host.address):
        return f"cannot reach {name} on a random port at its `address`, which is not one of its own", _OVERLAY
    if near or target.host.address:
        return f"cannot reach {name} on a random port", _firewall(target, (near or tried[0]).dial.address)
    return f"cannot reach {name}, whose addresses may be private to it", f"{_OVERLAY}; or open its firewall"


def _route_fault(site: Site, address: str, source: str | None) -> str | None:
    links = site.links_to(address)
    if len(links) > 1:
        return f"{' and '.join(links)} are in one subnet, so packets may leave by the wrong one"
    if leaving := site.detour(address, source):
        return f"packets for the subnet of {links[0]} leave by {leaving}"
    return None


def _lower_mtu(target: Site, reach: Reach) -> str:
    interface = target.interface_of(reach.arrived)
    name = interface.name if interface else "INTERFACE"
    command = {
        "linux": f"sudo ip link set dev {name} mtu 1280",
        "darwin": f"sudo ifconfig {name} mtu 1280",
        "windows": f'netsh interface ipv4 set subinterface "{name}" mtu=1280',
    }[target.survey.identity.family]
    return f"the MTU is too high for the path, so lower it on both ends; on {target.name}: `{command}`"


def _subnet(site: Site, address: str | None) -> str:
    own = [each for interface in site.survey.interfaces for each in interface.addresses if each.ip == address]
    network = ipaddress.ip_network(own[0], strict=False) if own else None
    return str(network) if network and network.num_addresses > 1 else "PEER_ADDRESS"


def _firewall(target: Site, address: str | None, program: str | None = None) -> str:
    """Returns the remedy for a firewall. It opens all TCP ports, because ranks dial each other on random ones.

    macOS's goes by program, and the one that answers probes is the agent's Python, unless `program` names another.
    """
    subnet, python = _subnet(target, address), shlex.quote(program or target.survey.agent_program)
    command = {
        "linux": f"sudo ufw allow proto tcp from {subnet}",
        "darwin": f"sudo /usr/libexec/ApplicationFirewall/socketfilterfw --add {python} --unblockapp {python}",
        "windows": f"New-NetFirewallRule -DisplayName ddpctl -Protocol TCP -RemoteAddress {subnet} -Action Allow",
    }[target.survey.identity.family]
    return f"let {target.name}'s firewall accept all TCP from the other hosts, as with `{command}`"

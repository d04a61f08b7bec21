"""Choosing the network. An address counts only once a peer has reached that very host on it.

Every host dials the first host, and its own next neighbour, on all of their addresses.
"""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from launcher.config.model import Config, Host
from launcher.contract.facts import Interface, Survey
from launcher.contract.probes import Dial, Reach

_PREFERENCE = ("thunderbolt", "infiniband", "ethernet", "wifi", "tunnel", "container")

Reaches = Mapping[str, Sequence[Reach]]  # by the host that dialled


@dataclass(frozen=True)
class Link:
    address: str
    interface: str


Network = Mapping[str, Link]  # by host


@dataclass(frozen=True)
class Path:
    source: str
    target: str
    reach: Reach | None  # on a random port; None if nothing got through


@dataclass(frozen=True)
class Site:
    host: Host
    survey: Survey

    @property
    def name(self) -> str:
        return self.host.name

    @cached_property
    def addresses(self) -> list[str]:
        """The addresses that peers may try, likeliest first."""
        if self.host.address:
            return [self.host.address]
        found = [
            (":" in ip, _PREFERENCE.index(interface.kind) if interface.kind in _PREFERENCE else 2, index, ip)
            for interface in self.survey.interfaces
            for index, (ip, _) in enumerate(interface.addresses)
            # Gloo cannot use IPv6's link-local addresses, which mean nothing without a zone.
            if not ip.startswith("fe80:") and self._allows(interface, ip)
        ]
        return [row[-1] for row in sorted(found)]

    def interface_of(self, address: str | None) -> Interface | None:
        interfaces = self.survey.interfaces
        found = next((each for each in interfaces if any(ip == address for ip, _ in each.addresses)), None)
        if found is None and address and address.startswith("127."):
            return next((each for each in interfaces if each.kind == "loopback"), None)
        return found

    def links_to(self, address: str) -> list[str]:
        """The interfaces whose own subnet holds this address. Linux's eth0:1 is only a label on eth0."""
        try:
            wanted = ipaddress.ip_address(address)
        except ValueError:
            return []
        return list(dict.fromkeys(name for name, subnet in self._subnets if wanted in subnet))

    def detour(self, address: str, source: str | None) -> str | None:
        """The interface that packets from `source` leave by, if `address` is on the link of another."""
        links, leaving = self.links_to(address), self.interface_of(source)
        return leaving.name if links and leaving and leaving.name.partition(":")[0] not in links else None

    @cached_property
    def _subnets(self) -> list[tuple[str, ipaddress.IPv4Network | ipaddress.IPv6Network]]:
        return [
            (interface.name.partition(":")[0], ipaddress.ip_network(address, strict=False))
            for interface in self.survey.interfaces
            for address in interface.addresses
        ]

    def dials(self, target: "Site", port: int) -> list[Dial]:
        """List the dials to `target`. An address that both machines have, such as docker0's, is left out."""
        apart = self.survey.identity.machine != target.survey.identity.machine
        # Two systems can share a loopback, as Wine and its Linux do. The probe's token shows whether they do.
        told_loopback = (target.host.address or "").startswith("127.")
        return [
            Dial(target.name, address, port, target.survey.probe_token)
            for address in target.addresses
            if told_loopback or not (apart and self.interface_of(address))
        ]

    def _allows(self, interface: Interface, ip: str) -> bool:
        wanted = self.host.network
        if wanted is None:
            return interface.kind != "loopback"
        try:
            return ipaddress.ip_address(ip) in ipaddress.ip_network(wanted, strict=False)
        except ValueError:
            return interface.name == wanted


def on_one_machine(config: Config, sites: Sequence[Site]) -> Network | None:
    """The network that needs no proof, if there is one."""
    if len({site.survey.identity.machine for site in sites}) > 1:
        return None
    # Other machines may join an elastic job later. One that is only tried out on the controller stays off the network.
    elastic = config.torchrun and config.torchrun.min_hosts
    others_may_join = elastic and sites[0].addresses and not sites[0].host.local
    if others_may_join:
        return None
    if not any(site.host.address or site.host.network for site in sites):
        loopback = sites[0].interface_of("127.0.0.1")
        return {site.name: Link("127.0.0.1", loopback.name if loopback else "lo") for site in sites}
    return None


def split_roles(sites: Sequence[Site]) -> tuple[list[Site], Site | None]:
    """The hosts with ranks, and the coordinator."""
    return [site for site in sites if site.host.procs != 0], next((s for s in sites if s.host.procs == 0), None)


def pairs(workers: Sequence[Site], coordinator: Site | None, *, every_pair: bool = False) -> list[tuple[Site, Site]]:
    """List which host dials which. A host that is alone dials itself, which proves its own `address` or `network`."""
    found = []
    for index, site in enumerate(workers):
        peers = workers if every_pair else (workers[0], workers[(index + 1) % len(workers)])
        targets = {target.name: target for target in (coordinator, *peers) if target}
        found += [(site, target) for target in targets.values() if target is not site or len(workers) == 1]
    return found


def plan_dials(workers: Sequence[Site], coordinator: Site | None, *, every_pair: bool = False) -> dict[str, list[Dial]]:
    dials: dict[str, list[Dial]] = {site.name: [] for site in workers}
    for site, target in pairs(workers, coordinator, every_pair=every_pair):
        held = [port for purpose, port in target.survey.ports.items() if purpose in ("master", "rendezvous")]
        for port in [target.survey.probe_port, *(port.number for port in held if port.free and target is not site)]:
            dials[site.name] += site.dials(target, port)
    return dials


def in_waves(sites: Sequence[Site], dials: Mapping[str, Sequence[Dial]]) -> list[dict[str, list[Dial]]]:
    """Split the dials in two, so that no two hosts dial each other through a tunnel at the same moment.

    If both ends of an idle WireGuard tunnel begin a handshake at once, they cancel out, and it stays dead for seconds.
    """
    order = {site.name: index for index, site in enumerate(sites)}
    tunnels = {
        (site.name, ip)
        for site in sites
        for interface in site.survey.interfaces
        for ip, _ in interface.addresses
        if interface.kind == "tunnel"
    }
    through = {(name, each.host) for name, own in dials.items() for each in own if (each.host, each.address) in tunnels}
    first: dict[str, list[Dial]] = {}
    second: dict[str, list[Dial]] = {}
    for name, own in dials.items():
        for each in own:
            dial_each_other = {(name, each.host), (each.host, name)} <= through
            wave = second if dial_each_other and order[name] < order[each.host] else first
            wave.setdefault(name, []).append(each)
    return [first, second]


def reached(reaches: Reaches, dialler: Site, target: Site, port: int | None = None) -> dict[str, Reach]:
    """The addresses at which `dialler` found `target`."""
    port = port or target.survey.probe_port
    return {
        reach.dial.address: reach
        for reach in reaches[dialler.name]
        if reach.ok and reach.dial.host == target.name and reach.dial.port == port
    }


def shared_networks(workers: Sequence[Site], coordinator: Site | None, reaches: Reaches) -> list[Network]:
    """List the networks that join all hosts, likeliest first, and one for each set of interfaces."""
    extra: dict[str, Link] = {}
    if coordinator:
        links = (_link_for_all(coordinator, address, workers, reaches) for address in coordinator.addresses)
        link = next(filter(None, links), None)
        if link is None:
            return []
        extra[coordinator.name] = link
    found: dict[tuple[str, ...], Network] = {}
    for strict in (True, False):
        for address in workers[0].addresses:
            network = _network_around(address, workers, reaches, strict=strict)
            if network:
                found.setdefault(tuple(link.interface for link in network.values()), {**extra, **network})
        if found:
            break
    return list(found.values())


def _network_around(address: str, workers: Sequence[Site], reaches: Reaches, *, strict: bool) -> Network | None:
    """Find each host's link on the network where the first host has `address`.

    Unless `strict`, a host may send by one of its links and be reached by another.
    """
    first = workers[0]
    link = _link_for_all(first, address, workers[1:] or workers, reaches)
    if link is None:
        return None
    network = {first.name: link}
    for index, site in enumerate(workers[1:]):
        proven = reached(reaches, workers[index], site)
        # The address that it uses toward the first host is on the same network, if peers can reach it there.
        own = reached(reaches, site, first)[address].source or ""
        pinned = site.host.address or site.host.network
        reach = proven.get(own) or (next(iter(proven.values()), None) if pinned and not strict else None)
        link = reach and _link(site, reach)
        if not link or (strict and site.detour(address, own)):
            return None
        network[site.name] = link
    return network


def _link_for_all(target: Site, address: str, diallers: Sequence[Site], reaches: Reaches) -> Link | None:
    found = [reached(reaches, dialler, target).get(address) for dialler in diallers]
    return _link(target, found[0]) if found[0] and all(found) else None


def _link(site: Site, reach: Reach) -> Link | None:
    interface = site.interface_of(reach.address) or site.interface_of(reach.arrived)
    return Link(reach.address, interface.name) if interface and reach.address else None


def fingerprint(sites: Sequence[Site]) -> str:
    """Summarise the hosts' addresses. A remembered choice of network holds only while this stays the same."""
    # IPv6 hosts change their temporary addresses daily, within one subnet.
    return repr([(site.name, sorted({_lasting(address) for address in site.addresses})) for site in sites])


def _lasting(address: str) -> str:
    try:
        return str(ipaddress.IPv6Network((address, 64), strict=False))
    except ValueError:
        return address
